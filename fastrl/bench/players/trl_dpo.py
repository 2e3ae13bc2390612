"""A step of TRL's DPOTrainer."""

import tempfile
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from fastrl.bench.players import pairs, task
from fastrl.bench.players.trl import _TakingTurns
from fastrl.bench.serving import Turns


def play(turns: Turns, micro_batch: int) -> None:
    workload = turns.workload
    with tempfile.TemporaryDirectory() as output:
        config = DPOConfig(
            output,
            use_cpu=workload.device == "cpu",
            bf16=False,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.prompts // micro_batch,
            learning_rate=task.LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=task.MOST_STEPS,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            model_init_kwargs={"dtype": "float32"},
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
