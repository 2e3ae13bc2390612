"""The memory plan under a trainer of TRL's, which has chosen the micro-batch and may allow checkpointing."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl.learner.footprint import Footprint, Sizes
from fastrl.learner.plan import DoesNotFit, Plan, Planner, Workload, free_memory
from fastrl.models.loading import Model
from fastrl.ops import backends

MAX_BATCH = 256
KEPT_SHARE = 0.25  # of the spare memory, that activations may take although checkpointing is on


def product_dtype(trainer: Any, view: Model) -> torch.dtype:
    """A CPU with no instructions for half precision multiplies float32 weights faster as they are."""
    mixed = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision)
    if mixed and view.device.type == "cpu":
        fast = mixed == torch.bfloat16 and backends.kernels("cpu").active.bfloat16_instructions()
        return mixed if fast else view.dtype
    return mixed or view.dtype


def plan(
    trainer: Any, view: Model, prompts: Sequence[Sequence[int]], max_tokens: int, dtype: torch.dtype
) -> Plan:
    """Leaves room for the gradients and AdamW's moments, which do not exist before the first update."""
    held = sum(p.nbytes for p in view.parameters() if p.device == view.device) + _training_state(
        trainer, view
    )
    groups, longest = max(1, len({*map(tuple, prompts)})), max(map(len, prompts), default=0)
    planner = Planner(
        footprint_of(trainer, view, dtype),
        str(view.device),
        free_memory(view.device) + held,
        Workload(groups, -(-len(prompts) // groups), longest, max_tokens),
        trainer.args.per_device_train_batch_size * (longest + max_tokens),
        # TRL switches checkpointing off while it generates.
        any(getattr(trainer.args, f"{name}_checkpointing", False) for name in ("activation", "gradient")),
    )
    try:
        chosen = planner.plan()
    except DoesNotFit:  # its optimiser may be smaller than AdamW, so the run is left to try
        chosen = planner.smallest()
        warnings.warn(f"fastrl: with AdamW this run may not fit.\n{chosen}", RuntimeWarning, stacklevel=2)
        return chosen
    if chosen.micro_batch_tokens < (planner.micro_batch_tokens or 0):
        rows = max(1, chosen.micro_batch_tokens // (longest + max_tokens))
        message = (
            f"a micro-batch of the longest completions may not fit; per_device_train_batch_size={rows} would"
        )
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    return chosen


def keep_activations_if_they_fit(trainer: Any, view: Model, tokens: int) -> None:
    """Checkpointing changes no result, so a pass that is small beside the spare memory goes without."""
    if not any(layer.gradient_checkpointing for layer in view.model.layers):
        return
    footprint = footprint_of(trainer, view)
    still_to_come = footprint.gradients() + footprint.state()["optimiser"] - _training_state(trainer, view)
    spare = free_memory(view.device) - max(0, still_to_come) - footprint.pass_weights()
    if footprint.activations(tokens, checkpointing=False) <= KEPT_SHARE * spare:
        for layer in view.model.layers:
            layer.gradient_checkpointing = False


def footprint_of(trainer: Any, view: Model, engine_dtype: torch.dtype | None = None) -> Footprint:
    return Footprint(
        Sizes.of(view),
        on_gpu=view.device.type == "cuda",
        dtype=product_dtype(trainer, view),
        engine_dtype=engine_dtype,
        max_batch=MAX_BATCH,
        reference=False,  # TRL has loaded it already, if it keeps one
        shards=1,
        foreign_dtype=view.dtype,
    )


def _training_state(trainer: Any, view: Model) -> int:
    """Returns the bytes of the gradients and of the optimiser's state that exist already."""
    states = getattr(trainer.optimizer, "state", {}).values()
    held = [*(p.grad for p in view.parameters()), *(x for state in states for x in state.values())]
    return sum(x.nbytes for x in held if isinstance(x, Tensor) and x.device == view.device)
