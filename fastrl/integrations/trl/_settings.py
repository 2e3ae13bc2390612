"""From the generation config that TRL would hand to transformers, to the engine's settings."""

from typing import Any, NamedTuple

from fastrl.engine import SamplingParams
from fastrl.models.families.parts import Unsupported

_HONOURED = {
    *("max_new_tokens", "min_new_tokens", "suppress_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
}
_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id", "max_length", "transformers_version"),
    *("use_cache", "cache_implementation", "compile_config", "disable_compile"),
}
_OFF = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
}


class Settings(NamedTuple):
    params: SamplingParams
    suppressed: frozenset[int]  # tokens that are never drawn
    min_tokens: int
    too_early: frozenset[int]  # tokens that are not drawn among the first `min_tokens`


def settings_of(trainer: Any, generation_config: Any) -> Settings:
    # As in transformers, what the trainer leaves unset comes from the model, then from these.
    config: dict[str, Any] = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
    for source in (trainer.model.generation_config, generation_config):
        config |= {key: value for key, value in source.to_dict().items() if value is not None}
    eos = config.pop("eos_token_id", [])
    eos = {eos} if isinstance(eos, int) else set(eos)
    for key, value in config.items():
        is_off = value is False or value == _OFF.get(key)
        if not (is_off or key in _HONOURED | _WITHOUT_EFFECT or key.startswith("_")):
            raise Unsupported(f"the engine has no setting for {key}={value!r}")
    if "max_new_tokens" not in config:
        raise Unsupported("max_completion_length is not set")

    cut_at = getattr(trainer, "eos_token_ids", [trainer._tokenizer.eos_token_id])  # older releases have one
    params = SamplingParams(
        max_tokens=config["max_new_tokens"],
        temperature=config["temperature"] if config.get("do_sample") else 0.0,
        top_k=config["top_k"],
        top_p=config["top_p"],
        min_p=config["min_p"],
        stop_token_ids=sorted({*eos, *cut_at} - {None}),
        ignore_eos=True,  # the stop tokens are TRL's choice
    )
    suppressed, least = frozenset(config.get("suppress_tokens", ())), config.get("min_new_tokens", 0)
    return Settings(params, suppressed, min(least, params.max_tokens), suppressed | eos)
