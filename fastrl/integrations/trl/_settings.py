"""From the generation config that TRL would hand to transformers, to the engine's settings."""

from typing import Any

from fastrl.engine import SamplingParams

_HONOURED = {"max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p"}
_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id", "max_length", "transformers_version"),
    *("use_cache", "cache_implementation", "compile_config", "disable_compile"),
}
_OFF = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
}


class Unsupported(ValueError):
    """The engine cannot generate as this trainer asks."""


def sampling_params(trainer: Any) -> tuple[SamplingParams, bool]:
    """The engine's settings, and whether completions must have the full length."""
    if trainer.use_vllm or trainer.use_transformers_continuous_batching:
        raise Unsupported("use_vllm or use_transformers_continuous_batching asks for another engine")
    # As in transformers, what the trainer leaves unset comes from the model, then from these.
    config: dict[str, Any] = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
    for source in (trainer.model.generation_config, trainer.generation_config):
        config |= {key: value for key, value in source.to_dict().items() if value is not None}
    eos = config.pop("eos_token_id", [])
    eos = {eos} if isinstance(eos, int) else set(eos)
    for key, value in config.items():
        is_off = value is False or value == _OFF.get(key)
        if not (is_off or key in _HONOURED | _WITHOUT_EFFECT or key.startswith("_")):
            raise Unsupported(f"the engine has no setting for {key}={value!r}")
    if "max_new_tokens" not in config:
        raise Unsupported("max_completion_length is not set")

    params = SamplingParams(
        max_tokens=config["max_new_tokens"],
        temperature=config["temperature"] if config.get("do_sample") else 0.0,
        top_k=config["top_k"],
        top_p=config["top_p"],
        min_p=config["min_p"],
        stop_token_ids=sorted({*eos, *trainer.eos_token_ids} - {None}),
        ignore_eos=True,  # the stop tokens are TRL's choice
    )
    minimum = config.get("min_new_tokens", 0)
    unfiltered = params.temperature > 0 and (params.top_k, params.top_p, params.min_p) == (0, 1, 0)
    if minimum and not (minimum >= params.max_tokens and unfiltered and eos == set(params.stop_token_ids)):
        raise Unsupported("min_new_tokens works only at the full length, sampling with no filter")
    return params, bool(minimum)
