"""A training step by TRL's GRPOTrainer, or by fastrl's subclass with the same arguments."""

import importlib
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig

from fastrl.bench.machine import peer
from fastrl.bench.players import task
from fastrl.bench.serving import CHECK_TOKENS, Turns
from fastrl.models.loading import load_tokenizer


def trainer_settings(device: str, micro_batch: int) -> dict[str, Any]:
    """What every TRL trainer is timed with."""
    return {
        "use_cpu": device == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": micro_batch,
        "learning_rate": task.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_steps": task.MOST_STEPS,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "model_init_kwargs": {"dtype": "float32"},
    }


def play(
    turns: Turns,
    module: str,
    micro_batch: int,
    questions: Sequence[str] = (),
    lora_rank: int = 0,
    kl_coef: float = 0.0,
    bfloat16: bool = False,
    peft: dict[str, Any] | None = None,
) -> None:
    workload = turns.workload
    warnings.filterwarnings("error", "fastrl: .* is left to TRL")  # the subclass must not be timed as TRL
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output,
            gradient_accumulation_steps=workload.sequences // micro_batch,
            num_generations=workload.samples,
            max_completion_length=workload.new_tokens,
            generation_kwargs=None if questions else {"min_new_tokens": workload.new_tokens},
            shuffle_dataset=not questions,
            beta=kl_coef,
            router_aux_loss_coef=0.0,
            disable_dropout=True,
            loss_type="dr_grpo",
            scale_rewards="none",
            **trainer_settings(workload.device, micro_batch) | dict[str, Any](bf16=bfloat16),
        )
        chats = [[{"role": "user", "content": question}] for question in questions] * task.MOST_STEPS
        data = Dataset.from_dict({"prompt": chats or task.prompts(workload, load_tokenizer(workload.folder))})
        adapter = lora_rank and peer("peft").LoraConfig(
            r=lora_rank, lora_alpha=32, **peft or {"target_modules": "all-linear"}
        )
        trainer = importlib.import_module(module).GRPOTrainer(
            workload.folder, task.reward(workload, bool(questions)), config, data, peft_config=adapter or None
        )
        trainer.add_callback(_TakingTurns(turns, trainer))
        trainer.train()


class _TakingTurns(TrainerCallback):
    def __init__(self, turns: Turns, trainer: Any) -> None:
        self.turns, self.trainer = turns, trainer

    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        """Scores the second half of a few rows, and updates on that to allocate the optimiser's state."""
        ids = torch.tensor(self.turns.workload.prompt_ids(0, 2 * CHECK_TOKENS), device=model.device)
        score = self.trainer._get_per_token_logps_and_entropies
        logp = score(model, ids, torch.ones_like(ids), CHECK_TOKENS)[0]
        logp.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        self.turns.ready({"logp": logp.tolist()})

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.turns.begin()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if not any(p.grad.any() for p in sorted(model.parameters(), key=torch.numel) if p.requires_grad):
            raise RuntimeError("the step has no gradient")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.turns.end()
