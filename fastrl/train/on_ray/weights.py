"""Weights as numpy arrays, which Ray's object store shares without a copy."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fastrl.models import lora
from fastrl.models.loading import Model

Arrays = dict[str, np.ndarray]


def to_send(model: Model, engine_dtype: torch.dtype) -> dict[str, Tensor]:
    """The trained ones. Matrices that an engine would round to bfloat16 are rounded first."""
    halve = engine_dtype == torch.bfloat16 and not lora.adapted(model)
    return {
        name: (p.detach().bfloat16() if halve and p.dim() > 1 else p.detach()).cpu()
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """numpy has no bfloat16, so those travel as int16."""
    return {
        name: (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy() for name, x in tensors.items()
    }


def as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # that they are read-only
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {name: x.view(torch.bfloat16) if x.dtype == torch.int16 else x for name, x in tensors.items()}
