"""TRL's trainers on fastrl's engine and packed pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import trl

from fastrl.integrations.trl._online import Online
from fastrl.integrations.trl._scoring import Scores
from fastrl.integrations.trl._support import SCORING, left_to_trl, replaced
from fastrl.learner.malloc import keeping_freed_memory
from fastrl.models.families.parts import Unsupported

_KNOWN_INPUTS = {
    "input_ids",
    "attention_mask",
    "labels",
    "fused_lm_head",
    "use_cache",
    "output_router_logits",
}


class GRPOTrainer(Online, trl.GRPOTrainer):
    """Takes TRL's arguments and computes TRL's loss, but runs each prompt once for its whole group.

    Where it cannot honour a model or a setting, that part is left to TRL, with one warning.
    """

    train = keeping_freed_memory()(trl.GRPOTrainer.train)


class RLOOTrainer(Online, trl.RLOOTrainer):
    """TRL's RLOOTrainer, with the same two parts replaced as in `GRPOTrainer`."""

    train = keeping_freed_memory()(trl.RLOOTrainer.train)


class DPOTrainer(trl.DPOTrainer):
    """Takes TRL's arguments and computes TRL's loss, but runs a pair's prompt once, and no padding."""

    train = keeping_freed_memory()(trl.DPOTrainer.train)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._packing():
            return super().compute_loss(*args, **kwargs)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        with self._packing():
            return super().compute_ref_log_probs(*args, **kwargs)

    @contextlib.contextmanager
    def _packing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in {self.model, self.ref_model} - {None}:
                stack.enter_context(replaced(model, "forward", self._packed_forward(model)))
            yield

    def _packed_forward(self, model: Any) -> Any:
        theirs = model.forward

        def forward(*args: Any, **inputs: Any) -> Any:
            try:
                if args or not inputs.get("fused_lm_head"):
                    raise Unsupported("the trainer asks for all logits")
                if given := [name for name in inputs if name not in _KNOWN_INPUTS]:
                    raise Unsupported(f"the batch has {', '.join(given)}")
                rows = (inputs["input_ids"], inputs["attention_mask"], inputs["labels"] != -100)
                scores = Scores(self, model, *rows, with_aux_loss=inputs.get("output_router_logits", False))
            except Unsupported as reason:
                left_to_trl(self, SCORING, reason)
            else:
                return scores.compute(with_entropy=True)
            return theirs(*args, **inputs)

        return forward
