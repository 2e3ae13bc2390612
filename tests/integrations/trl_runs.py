"""Tiny GRPO runs. As a script, it compares the two trainers under DDP."""

import copy
import os
import random
import sys
import tempfile
from unittest import mock

import peft
import tiny
import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from fastrl.integrations import trl as ours
from fastrl.integrations.trl import _online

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
    "pad_to_multiple_of": None,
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


def build(kind, folder, prompts=PROMPTS, model=None, **settings):
    """`settings` holds both the trainer's arguments and its config's."""
    arguments = {
        key: settings.pop(key) for key in ("rollout_func", "peft_config", "tools") if key in settings
    }
    name = kind.__name__.removesuffix("Trainer")
    columns, defaults = {"prompt": prompts}, DEFAULTS
    if name == "DPO":
        columns |= {"chosen": [" yes", " a long and fine answer"] * 2, "rejected": [" yes, no", " x"] * 2}
        defaults = {
            key: value for key, value in DEFAULTS.items() if key in trl.DPOConfig.__dataclass_fields__
        }
        defaults["per_device_train_batch_size"] = 2
    else:
        arguments["reward_funcs"] = reward
    config = getattr(trl, f"{name}Config")(f"{folder}/out", **defaults | settings)
    arguments = copy.deepcopy(arguments) | {"args": config, "train_dataset": Dataset.from_dict(columns)}
    return kind(model() if model else str(folder), **arguments)


def lora(**settings):
    """Unlike a new adapter, this one is not 0, so the policy differs from its reference."""
    defaults = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | settings)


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


def replayed(folder, name="GRPOTrainer", **settings):
    """What `train` gives for our trainer, which samples, and for TRL's on the tokens that ours drew.

    Third is our trainer. The log-probs of its samples are checked against transformers' on the way.
    """
    drawn, complete = [], _online.complete

    def recording(trainer, prompts, config):
        rows, logprobs = complete(trainer, prompts, config)
        with torch.no_grad():
            expected = tiny.logprobs(trainer.model, prompts[-1], rows[-1], trainer.temperature)
        expected = expected[range(len(rows[-1])), rows[-1]].float()
        torch.testing.assert_close(torch.tensor(logprobs[-1]), expected, atol=1e-3, rtol=0)
        drawn.append(rows)
        return rows, logprobs

    def replay(input_ids, generation_config, **_):
        rows = [*map(torch.tensor, drawn.pop(0))]
        return torch.cat([input_ids, pad_sequence(rows, True, generation_config.pad_token_id)], 1)

    with mock.patch.object(_online, "complete", recording):
        got = train(trainer := build(getattr(ours, name), folder, **settings))
    assert drawn
    stock = build(getattr(trl, name), folder, **settings)
    stock.model.generate = replay
    return got, train(stock), trainer


def one_of_two_ranks(rank, folder, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    torch.testing.assert_close(
        *both(folder, ddp_backend="gloo", activation_checkpointing=True, peft_config=lora(), beta=0.1),
        atol=2e-5,
        rtol=1e-3,
    )
    trainer = build(ours.GRPOTrainer, folder, ddp_backend="gloo")
    assert trainer.accelerator.num_processes == 2
    samples = [None, None]
    torch.distributed.all_gather_object(samples, ours.rollout_func(PROMPTS, trainer)["completion_ids"])
    assert samples[0] != samples[1]
    gradients = [None, None]
    torch.distributed.all_gather_object(gradients, train(trainer)[0])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert not hasattr(trainer, "_left_to_trl")
    torch.distributed.barrier()
    # If DDP holds a gloo group's last reference, torch frees it under the GIL, which can deadlock.
    os._exit(0)


if __name__ == "__main__":
    ours.GRPOTrainer  # noqa: B018 - imported once, before the fork
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(
            one_of_two_ranks, (sys.argv[1], meeting), 2, start_method="fork"
        )
