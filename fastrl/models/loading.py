"""Models and tokenizers from the Hugging Face hub or a folder."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from fastrl.chat import with_end_of_turn
from fastrl.models import lora, multimodal
from fastrl.models.in_parts import save_in_parts
from fastrl.models.stored_adapter import StoredAdapter
from fastrl.ops.rounding import narrow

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


def scoring_dtype(device: torch.device) -> torch.dtype:
    """For a model that only scores. A GPU multiplies bfloat16 about ten times faster than float32."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if fast else torch.float32


def load_model(name: str | os.PathLike[str], dtype: torch.dtype | str) -> Model:
    """Reads safetensors only, never a pickle, and runs no code that comes with the model.

    Weights that are stored wider than bfloat16 are rounded to it without bias, so fine-tuning survives.
    An adapter is merged into its base, in float32. Of a multimodal model, this is the part that reads text.
    """
    narrowing = dtype in (torch.bfloat16, "bfloat16")
    if adapter := find_adapter(name):
        model = merged(with_adapter(adapter, _load_whole(adapter.base, torch.float32)))
    else:
        model = _load_whole(name, "auto" if narrowing else dtype)
    if narrowing and model.dtype != torch.bfloat16:
        narrow_parameters(model, torch.bfloat16)
    return model


def find_adapter(name: str | os.PathLike[str]) -> StoredAdapter | None:
    with explained("model", os.path.expanduser(name)):
        return StoredAdapter.find(name)


def with_adapter(adapter: StoredAdapter, base: Model) -> Any:
    """Returns a peft model."""
    with explained("model", adapter.name):
        return adapter.on(base)


def merged(adapted: Any) -> Model:
    """A peft model as a plain one, in place."""
    if adapted.active_peft_config.is_prompt_learning:
        raise ValueError(f"peft's {adapted.peft_type.value} is not supported: use an adapter such as LoRA")
    return multimodal.text_model(adapted.merge_and_unload().requires_grad_(True))


def load_config(name: str | os.PathLike[str]) -> Any:
    """That of the model, or of an adapter's base."""
    from transformers import AutoConfig

    name = adapter.base if (adapter := find_adapter(name)) else os.path.expanduser(name)
    with explained("model", name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _load_whole(name: str | os.PathLike[str], dtype: torch.dtype | str) -> Model:
    from transformers import AutoModelForCausalLM
    from transformers.utils import cached_file

    name = os.path.expanduser(name)
    if Path(name, "config.toml").is_file() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is a run folder; its model is in {Path(name, 'model')}")
    if Path(name, lora.CONFIG).is_file():
        raise ValueError(f"{name} holds both a whole model and an adapter: move one to a folder of its own")
    kind = multimodal.auto_class(load_config(name))
    with explained("model", name):
        model, report = kind.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        if kind is not AutoModelForCausalLM:
            folder = loaded_from(name)
            for file in multimodal.PROCESSOR_FILES:  # the hub sends only what is asked for
                cached_file(name, file, revision=folder.name, _raise_exceptions_for_missing_entries=False)
            multimodal.keep_rest(model, folder)
    if mismatched := sorted(report["mismatched_keys"]):  # transformers' own error does not say which
        key, stored, expected = mismatched[0]
        raise ValueError(
            f"model {str(name)!r} has {key} of shape {list(stored)}, but its config needs {list(expected)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"model {str(name)!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return multimodal.text_model(model.eval())


def loaded_from(name: str | os.PathLike[str]) -> Path:
    """The folder of a model that has just been loaded. Asked again, the hub may name another revision."""
    from transformers.utils import cached_file

    return Path(str(cached_file(os.path.expanduser(name), "config.json", local_files_only=True))).parent


def load_as_stored(name: str | os.PathLike[str]) -> Model:
    """In half precision if the files hold nothing else, and otherwise in float32. No value changes."""
    model = load_model(name, "auto")  # "auto" follows the config, which need not match the files
    kinds = set()
    for file in loaded_from(name).glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            kinds |= {stored.get_slice(key).get_dtype() for key in stored.keys()}  # noqa: SIM118
    exact = {torch.bfloat16: {"BF16"}, torch.float16: {"F16"}, torch.float32: kinds}.get(model.dtype) == kinds
    return model if exact else load_model(name, torch.float32)


def narrow_parameters(model: Model, dtype: torch.dtype) -> None:
    """In place, one at a time. Buffers stay as they are: RoPE's frequencies need their precision."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not _stays_wide(model, name):
            parameter.data = narrow(parameter, name, dtype)
    model.config.dtype = dtype


def _stays_wide(model: Model, name: str) -> bool:
    return name.endswith(lora.PARTS) or any(part in name for part in model._keep_in_fp32_modules_strict or ())


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer | None:
    """None for a folder that has no tokenizer; such a model still takes token ids."""
    from transformers import AutoTokenizer

    name = os.path.expanduser(name)
    if (adapter := find_adapter(name)) and not adapter.has_tokenizer:
        name = adapter.base
    folder = Path(name)
    if folder.is_dir() and not any((folder / file).exists() for file in _TOKENIZER_FILES):
        return None
    with explained("the tokenizer of", name):
        # Where mistral-common is installed, it would stand in for the tokenizer, and has no chat template.
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)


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


def save_model(model: Model, tokenizer: Tokenizer, folder: Path, dtype: torch.dtype | None = None) -> None:
    """An adapter is merged in. The weights are saved in `dtype`, or as the model holds them."""
    asked = dtype is not None  # `model.dtype` is only that of the first weight
    rest, dtype, model = multimodal.rest_of(model), dtype or model.dtype, multimodal.whole_model(model)
    held = model.state_dict(keep_vars=True) | rest.tensors
    weights, several = lora.Merged(model, held), bool(model.config.sub_configs)
    converting = asked or several or bool(lora.adapted(model)) or dtype != model.dtype

    def make(names: list[str]) -> dict[str, torch.Tensor]:
        made: dict[int, torch.Tensor] = {}
        for name in names:  # a tied tensor must stay one tensor, or transformers would not see the tie
            if id(held[name]) not in made:
                tensor = weights[name].detach()
                if converting and tensor.is_floating_point() and not _stays_wide(model, name):
                    tensor = narrow(tensor, name, dtype)
                made[id(held[name])] = tensor.cpu()
        return {name: made[id(held[name])] for name in names}

    with _no_progress_bars(), _generation_config_unchecked(model, tokenizer, folder):
        save_in_parts(model, folder, {name: held[name].numel() * dtype.itemsize for name in weights}, make)
    for file, content in rest.files.items():
        Path(folder, file).write_bytes(content)
    if several or dtype != model.dtype:  # transformers has written the model's own
        config = copy.deepcopy(model.config)
        for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
        config.save_pretrained(folder)
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:  # which is how tokenizers reports a full disk
            raise
        raise OSError(f"saving the tokenizer failed: {error}") from error


@contextlib.contextmanager
def _generation_config_unchecked(model: Model, tokenizer: Tokenizer, folder: Path) -> Iterator[None]:
    """transformers loads a temperature without do_sample, which many models have, but refuses to save it."""
    if not model.can_generate():
        yield
        return
    own = model.generation_config
    try:
        model.generation_config = type(own)()
        yield
    finally:
        model.generation_config = own
    saved = copy.copy(own)
    saved.eos_token_id = with_end_of_turn(own.eos_token_id, tokenizer)  # a base model lacks these
    saved.to_json_file(Path(folder, "generation_config.json"), keys_to_pop=["compile_config"])


@contextlib.contextmanager
def explained(what: str, name: str | os.PathLike[str]) -> Iterator[None]:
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
