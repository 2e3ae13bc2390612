"""Models and tokenizers from the Hugging Face hub or a folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fastrl.models import lora

Model = Any  # a transformers causal language model
Tokenizer = Any

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
        return torch.empty(0, device=resolved).device  # with its index filled in
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {str(device)!r} cannot be used: {_first_line(error)}") from error


def load_model(name: str | os.PathLike[str], dtype: torch.dtype | str) -> Model:
    """Reads safetensors only, never a pickle, and runs no code that comes with the model."""
    from transformers import AutoModelForCausalLM

    name = os.path.expanduser(name)
    if Path(name, "config.toml").is_file() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is a run folder; its model is in {Path(name, 'model')}")
    if Path(name, lora.CONFIG).is_file():
        raise _is_an_adapter(name)
    with _explained("model", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if hasattr(model, "peft_config"):  # from the hub: transformers has wrapped the layers of its base
        raise _is_an_adapter(name)
    if mismatched := sorted(report["mismatched_keys"]):  # transformers' own error does not say which
        key, stored, expected = mismatched[0]
        raise ValueError(
            f"model {str(name)!r} has {key} of shape {list(stored)}, but its config needs {list(expected)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"model {str(name)!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.eval()


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer | None:
    """None for a folder that has no tokenizer; such a model still takes token ids."""
    from transformers import AutoTokenizer

    name = os.path.expanduser(name)
    folder = Path(name)
    if folder.is_dir() and not any((folder / file).exists() for file in _TOKENIZER_FILES):
        return None
    with _explained("the tokenizer of", name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def require_tokenizer(name: str) -> Tokenizer:
    if (tokenizer := load_tokenizer(name)) is None:
        raise ValueError(f"the folder {name} has no tokenizer")
    return tokenizer


def context_length(model: Model, tokenizer: Tokenizer) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts positions from after this one
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return int(min(limit for limit in (positions, tokenizer.model_max_length) if limit > 0))


def save_model(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    """An adapter is merged in."""
    weights = None
    if lora.adapted(model):
        merged = lora.Merged(model, model.state_dict())
        # The others stay the tensors that they are, or transformers would not see which are tied.
        weights = {name: tensor.cpu() if merged.sums(name) else tensor for name, tensor in merged.items()}
    with _no_progress_bars():
        model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


def _is_an_adapter(name: str | os.PathLike[str]) -> ValueError:
    beside = Path(name).absolute().parent / "model"
    if (beside.parent / "config.toml").is_file() and beside.is_dir():
        return ValueError(f"{name} is an adapter, not a whole model; the merged model is in {beside}")
    return ValueError(
        f"{name} is an adapter, not a whole model: merge it into its base with peft's merge_and_unload()"
    )


@contextlib.contextmanager
def _explained(what: str, name: str | os.PathLike[str]) -> Iterator[None]:
    path = Path(name)
    if not path.is_dir() and (path.exists() or path.is_absolute() or str(name).startswith(".")):
        raise FileNotFoundError(f"model {str(name)!r} is not a folder")
    try:
        with _no_progress_bars():
            yield
    except Exception as error:  # the hub, safetensors and tokenizers each have their own types
        raise OSError(f"cannot load {what} {str(name)!r}: {_first_line(error)}") from error


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Silences transformers' bar over tensors, and keeps the hub's over downloads."""
    from transformers.utils import logging

    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
