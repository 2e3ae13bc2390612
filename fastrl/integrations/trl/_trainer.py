"""TRL's GRPOTrainer, with generation and the log-probability pass replaced."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import trl
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastrl.integrations.trl._regroup import Batch, regroup, rows_are_independent
from fastrl.integrations.trl._rollout import Rows, complete
from fastrl.integrations.trl._scoring import as_trajectories, score
from fastrl.integrations.trl._settings import Unsupported
from fastrl.integrations.trl._support import model_obstacle
from fastrl.models.loading import Model
from fastrl.train.memory import recycling_memory


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments and computes TRL's loss, but runs each prompt once for its whole group.

    Where it cannot honour a model or a setting, that part is left to TRL, with one warning.
    """

    _buffered_inputs: Any
    train = recycling_memory()(trl.GRPOTrainer.train)

    def _generate_single_turn(
        self,
        prompt_ids: Rows,
        images: Any,
        multimodal_fields: Any,
        num_generations: int,
        has_tool_images: bool = False,
    ) -> tuple[Rows, Any, Any]:
        try:
            if images or multimodal_fields or has_tool_images:
                raise Unsupported("the prompts hold more than token ids")
            return complete(self, prompt_ids)[0], None, None  # TRL keeps no log-probs of its own samples
        except Unsupported as reason:
            self._warn_once("generation", str(reason))
        return super()._generate_single_turn(
            prompt_ids, images, multimodal_fields, num_generations, has_tool_images
        )

    def _get_per_token_logps_and_entropies(
        self,
        model: Model,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extras: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        bare = model.module if isinstance(model, DistributedDataParallel) else model
        reason = model_obstacle(self, bare)
        if given := [name for name, value in extras.items() if value is not None]:
            reason = reason or f"the batch has {', '.join(given)}"
        if reason:
            self._warn_once("the log-probability pass", reason)
        # With no token to score, TRL's pass still gives every weight the zero gradient that DDP waits for.
        elif trajectories := as_trajectories(input_ids, attention_mask, logits_to_keep):
            max_tokens = (batch_size or len(input_ids)) * input_ids.shape[1]
            settings = (logits_to_keep, max_tokens, self.temperature, compute_entropy)
            with (
                _forward_of(bare, lambda _: score(bare, trajectories, *settings)),
                self.accelerator.autocast(),
            ):
                logp, *entropy = model(input_ids)
            return logp, (entropy[0] if compute_entropy else None), None
        inputs = (
            model,
            input_ids,
            attention_mask,
            logits_to_keep,
            batch_size,
            compute_entropy,
            compute_aux_loss,
        )
        return super()._get_per_token_logps_and_entropies(*inputs, **extras)

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        before = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is before or not self._may_regroup(inputs):
            return inputs
        # No optimiser step ever falls inside a run of this many micro-batches.
        window = math.gcd(self.args.steps_per_generation, self.args.gradient_accumulation_steps)
        self._buffered_inputs = regroup(self._buffered_inputs, window)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _may_regroup(self, batch: Batch) -> bool:
        stock_loss = all(
            getattr(type(self), name) is getattr(trl.GRPOTrainer, name)
            for name in ("compute_loss", "_compute_loss")
        )
        plain = all(
            value is None or (isinstance(value, Tensor) and value.dim() <= 2) for value in batch.values()
        )
        return stock_loss and plain and rows_are_independent(self) and not model_obstacle(self, self.model)

    @functools.cached_property
    def _warned(self) -> set[str]:
        return set()

    def _warn_once(self, part: str, reason: str) -> None:
        if part not in self._warned:
            self._warned.add(part)
            warnings.warn(f"fastrl: {part} is left to TRL: {reason}", RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def _forward_of(model: Model, forward: Callable[..., Any]) -> Iterator[None]:
    """Lets `forward` be reached by calling the model's wrapper: that call is what makes DDP all-reduce."""
    own, model.forward = model.forward, forward
    try:
        yield
    finally:
        model.forward = own
