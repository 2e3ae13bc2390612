"""Tiny GRPO runs. As a script, it compares the two trainers under DDP."""

import os
import random
import sys
import tempfile

import tiny
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from fastrl.integrations import trl as ours

PROMPTS = ["one", "the second prompt", "another, and the longest of them", "4"]
DEFAULTS = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 6,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def scripted(prompts, trainer):
    """The same ragged completions for any trainer. They share beginnings, and hold the padding token."""
    draw = random.Random(trainer.state.global_step + 100 * trainer.accelerator.process_index)
    rows = [
        draw.choices([0, 5, 6, 7], k=draw.randint(0, 5)) + draw.choice([[tiny.EOS], [9]]) for _ in prompts
    ]
    return {"prompt_ids": trainer._tokenize_prompts(prompts)[0], "completion_ids": rows, "logprobs": None}


def build(kind, folder, prompts=PROMPTS, rollout_func=None, peft_config=None, **settings):
    config = ours.GRPOConfig(f"{folder}/out", **DEFAULTS | settings)
    data = Dataset.from_dict({"prompt": prompts})
    return kind(str(folder), reward, config, data, rollout_func=rollout_func, peft_config=peft_config)


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.steps.append(
            {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        )


def train(trainer):
    """Each step's gradients and loss."""
    gradients = Gradients()
    trainer.add_callback(gradients)
    trainer.train()
    assert any(gradient.any() for gradient in gradients.steps[0].values())
    return gradients.steps, torch.tensor([line["loss"] for line in trainer.state.log_history[:-1]])


def both(folder, rollout_func=scripted, **settings):
    """What `train` gives for our trainer and for TRL's, on the same tokens."""
    kinds = (ours.GRPOTrainer, trl.GRPOTrainer)
    return [train(build(kind, folder, rollout_func=rollout_func, **settings)) for kind in kinds]


def one_of_two_ranks(rank, folder, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    torch.testing.assert_close(
        *both(folder, ddp_backend="gloo", activation_checkpointing=True), atol=2e-5, rtol=1e-3
    )
    trainer = build(ours.GRPOTrainer, folder, ddp_backend="gloo")
    assert trainer.accelerator.num_processes == 2
    samples = [None, None]
    torch.distributed.all_gather_object(samples, ours.rollout_func(PROMPTS, trainer)["completion_ids"])
    assert samples[0] != samples[1]
    gradients = [None, None]
    torch.distributed.all_gather_object(gradients, train(trainer)[0])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert not trainer._warned
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    ours.GRPOTrainer  # noqa: B018 - imported once, before the fork
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(
            one_of_two_ranks, (sys.argv[1], meeting), 2, start_method="fork"
        )
