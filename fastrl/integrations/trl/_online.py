"""What GRPOTrainer and RLOOTrainer have replaced: generation, and the log-probability pass."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from fastrl.integrations.trl._regroup import Batch, regroup, rows_are_independent
from fastrl.integrations.trl._rollout import complete, one_rollout
from fastrl.integrations.trl._scoring import Scores
from fastrl.integrations.trl._support import SCORING, left_to_trl, native_view, replaced, require_same_pass
from fastrl.models.families.parts import Unsupported

if TYPE_CHECKING:
    from trl import GRPOTrainer as _Trainer
else:
    _Trainer = object


class Online(_Trainer):
    """Stands before TRL's trainer among the bases of a class."""

    _buffered_inputs: Any

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with one_rollout(self):
            return super()._generate(*args, **kwargs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        """Only the model's `generate` is replaced, whose form is the same in every release of TRL."""
        theirs, patched = self.model.generate, "generate" in vars(self.model)

        def generate(input_ids: Tensor, attention_mask: Tensor, generation_config: Any, **more: Any) -> Any:
            try:
                if patched:
                    raise Unsupported("the model's generate has been patched")
                if more:
                    raise Unsupported(f"the prompts come with {', '.join(more)}")
                prompts = [
                    row[mask].tolist()
                    for row, mask in zip(input_ids.cpu(), attention_mask.cpu() != 0, strict=True)
                ]
                rows = [torch.tensor(row) for row in complete(self, prompts, generation_config)[0]]
            except Unsupported as reason:
                left_to_trl(self, "generation", reason)
            else:
                padded = pad_sequence(rows, batch_first=True, padding_value=generation_config.pad_token_id)
                return torch.cat([input_ids, padded.to(input_ids)], 1)
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask} | more
            return theirs(**inputs, generation_config=generation_config)

        with replaced(self.model, "generate", generate):
            return super()._generate_single_turn(*args, **kwargs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extras: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        bare = model.module if isinstance(model, DistributedDataParallel) else model
        scored = attention_mask != 0
        scored[:, :-logits_to_keep] = False
        try:
            if given := [name for name, value in extras.items() if value is not None]:
                raise Unsupported(f"the batch has {', '.join(given)}")
            settings = (self.temperature, compute_aux_loss, batch_size)
            scores = Scores(self, bare, input_ids, attention_mask, scored, *settings)
        except Unsupported as reason:
            left_to_trl(self, SCORING, reason)
        else:

            def forward(_: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
                scores.compute(compute_entropy)
                entropy = None if scores.entropy is None else scores.entropy[:, -logits_to_keep:]
                return scores.log_probs[:, -logits_to_keep:], entropy, scores.aux_loss

            with replaced(bare, "forward", forward):
                return tuple(model(input_ids))
        return super()._get_per_token_logps_and_entropies(
            model,
            input_ids,
            attention_mask,
            logits_to_keep,
            batch_size=batch_size,
            compute_entropy=compute_entropy,
            compute_aux_loss=compute_aux_loss,
            **extras,
        )

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        before = self._buffered_inputs
        inputs: Batch = super()._prepare_inputs(generation_batch)
        # No optimiser step ever falls inside a run of this many micro-batches.
        window = math.gcd(self.args.steps_per_generation, self.args.gradient_accumulation_steps)
        if self._buffered_inputs is before or window == 1 or not self._may_regroup(inputs):
            return inputs
        self._buffered_inputs = regroup(self._buffered_inputs, window)
        inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]
        return inputs

    def _may_regroup(self, batch: Batch) -> bool:
        losses = (getattr(type(self), name) for name in ("compute_loss", "_compute_loss"))
        stock_loss = all(loss.__module__.startswith("trl.") for loss in losses)
        plain = all(
            value is None or (isinstance(value, Tensor) and value.dim() <= 2) for value in batch.values()
        )
        if not (stock_loss and plain and rows_are_independent(self)):
            return False
        try:  # TRL's own pass is faster on the rows as it has sorted them, by length
            require_same_pass(self.model, native_view(self, self.model), 0)
        except Unsupported:
            return False
        return True
