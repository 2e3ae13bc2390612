"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass."""

import functools

from torch.utils.checkpoint import checkpoint

from fastrl.models.families import why_not_native
from fastrl.models.loading import Model


def checkpoint_layers(model: Model) -> None:
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise ValueError(f"{type(model).__name__} does not support activation_checkpointing")
    native = not why_not_native(model)
    for layer in layers:
        # transformers heeds this flag only in training mode, which would switch dropout on too.
        if not native and not layer.gradient_checkpointing:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        layer.gradient_checkpointing = True
