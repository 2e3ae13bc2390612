"""A step of TRL's DPOTrainer."""

import tempfile
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from fastrl.bench.players import pairs
from fastrl.bench.players.trl import _TakingTurns, trainer_settings
from fastrl.bench.serving import Turns


def play(turns: Turns, micro_batch: int) -> None:
    workload = turns.workload
    with tempfile.TemporaryDirectory() as output:
        config = DPOConfig(
            output,
            gradient_accumulation_steps=workload.prompts // micro_batch,
            **trainer_settings(workload.device, micro_batch),
        )
        trainer = DPOTrainer(
            workload.folder, args=config, train_dataset=Dataset.from_list(pairs.rows(workload))
        )
        trainer.add_callback(_OnPairs(turns, trainer))
        trainer.train()


class _OnPairs(_TakingTurns):
    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        """Scores the first pair, and updates on it to allocate the optimiser's state."""
        trainer = self.trainer
        first = trainer._prepare_inputs(trainer.data_collator([trainer.train_dataset[0]]))
        logp = trainer.compute_ref_log_probs(trainer.ref_model, first)
        trainer.compute_loss(model, first).backward()
        optimizer.step()
        optimizer.zero_grad()
        self.turns.ready({"logp": [side.item() for side in logp]})
