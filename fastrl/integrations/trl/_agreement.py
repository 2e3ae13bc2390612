"""Trains a tiny model under a trainer of ours and under TRL's own, and compares the two."""

import contextlib
import io
import os
import random
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
import trl
from accelerate import state
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

_WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
_TEXTS = ["a b c", "d", "e f g h i", "j k"]
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "ACCELERATE_", "FSDP_", "PMI_", "OMPI_", "MV2_")
_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,  # clipping would hide a wrong scale
    "beta": 0.1,
    "max_steps": 2,
    "gradient_accumulation_steps": 2,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
_SAMPLING = {
    "per_device_train_batch_size": 3,
    "num_generations": 3,
    "max_completion_length": 5,
    "temperature": 0.8,
    "top_k": 1,
}


def compare(ours: Any) -> None:
    """Raises an error unless both draw the same greedy completions and reach the same weights."""
    name = ours.__name__
    theirs = getattr(trl, name)
    for base in (kind for kind in ours.__mro__ if kind.__module__.startswith("fastrl.")):
        hooks = {"_generate", "_generate_single_turn", "_get_per_token_logps_and_entropies"} & {*vars(base)}
        if lacking := [hook for hook in hooks if not hasattr(theirs, hook)]:
            raise AttributeError(f"it has no method {lacking[0]}")
    with _in_isolation(), tempfile.TemporaryDirectory() as folder:
        _save_model(folder)
        (samples, weights), (expected_samples, expected) = (_train(kind, folder) for kind in (ours, theirs))
    if samples != expected_samples:
        raise ValueError("the greedy completions differ")
    if not (weights - expected).norm() < 1e-3 * expected.norm():
        raise ValueError("the updates differ")


def _train(kind: Any, folder: str) -> tuple[list[Any], torch.Tensor]:
    """The first step is greedy. The second is on given tokens, which differ within a group."""
    samples: list[Any] = []
    config = getattr(trl, kind.__name__.replace("Trainer", "Config"))

    def given(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        shape, generator = (len(input_ids), 5), torch.Generator().manual_seed(0)
        return torch.cat([input_ids, torch.randint(1, 6, shape, generator=generator)], 1)

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        samples.append(completion_ids)
        trainer.model.generate = given
        return [float(sum(ids)) for ids in completion_ids]

    if kind.__name__ == "DPOTrainer":
        pairs = {"prompt": _TEXTS, "chosen": [" l m", " n", " a", " b c d"], "rejected": [" l", " m n"] * 2}
        arguments = config(folder, per_device_train_batch_size=2, **_SETTINGS)
        trainer = kind(folder, args=arguments, train_dataset=Dataset.from_dict(pairs))
    else:
        arguments, prompts = config(folder, **_SETTINGS, **_SAMPLING), Dataset.from_dict({"prompt": _TEXTS})
        trainer = kind(folder, reward_funcs=reward, args=arguments, train_dataset=prompts)
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    return samples, torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


def _save_model(folder: str) -> None:
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "eos_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(_WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **sizes, **ids, initializer_range=0.3)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@contextlib.contextmanager
def _in_isolation() -> Iterator[None]:
    """A trainer seeds every generator, and joins the launcher's ranks through state that all share."""
    streams = random.getstate(), np.random.get_state()
    own = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHERS)}
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, streams[0])
        stack.callback(np.random.set_state, streams[1])
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(mock.patch.dict(os.environ, own, clear=True))
        for shared in (state.PartialState, state.AcceleratorState, state.GradientState):
            stack.enter_context(mock.patch.dict(shared._shared_state, clear=True))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
