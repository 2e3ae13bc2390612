"""Generation by a mixture of experts and by a model with delta nets, and by the transformers fallback."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastrl.bench import limits, models
from fastrl.bench.case import Case, Contender, Settings
from fastrl.bench.machine import peer
from fastrl.bench.model_cases import LIMIT, NOT_COMPILED, PLAYERS, TOLERANCES, Weights
from fastrl.bench.workers import Worker
from fastrl.bench.workload import Workload

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN3_5 = {  # 0.8B
    **{"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
# name -> (what it is, its model type, and its shape if the weights are random)
MODELS: dict[str, tuple[str, str, dict[str, Any] | None]] = {
    "granite": (Path(GRANITE).name, "granitemoe", None),
    "qwen3.5": ("random weights, Qwen3.5-0.8B", "qwen3_5_text", QWEN3_5),
    "fallback": ("random weights, GPT-2", "gpt2", {}),
}


def folder(settings: Settings, name: str) -> Path:
    _, kind, shape = MODELS[name]
    if shape is None and not settings.smoke:
        return models.folder(replace(settings, model=GRANITE))
    if not (path := settings.scratch / name).exists():
        transformers = peer("transformers")
        tiny = models.TINY | {"num_hidden_layers": 4}
        config = transformers.AutoConfig.for_model(kind, **tiny if settings.smoke or shape is None else shape)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(path)
        models.word_tokenizer(config.vocab_size).save_pretrained(path)
    return path


def _weights(config: Any) -> tuple[Weights, int]:
    """Those that multiply each token, and how many a step of many tokens reads."""
    with torch.device("meta"):
        model = peer("transformers").AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight.numel()
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    sizes = {name: p.numel() for name, p in model.base_model.named_parameters() if id(p) not in embeddings}
    body, experts = sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)
    used = experts and experts * config.num_experts_per_tok // config.num_local_experts
    return Weights(body - experts + used, head), body + head


def generation(settings: Settings, name: str, length: int) -> Case:
    path = folder(settings, name)
    config = peer("transformers").AutoConfig.from_pretrained(path)
    sizes = (2, 4, length, 4) if settings.smoke else (4, 8, length, 64)
    work = Workload(str(path), settings.device, torch.get_num_threads(), config.vocab_size, *sizes)
    weights, read = _weights(config)
    dtype = "float32" if settings.device == "cpu" else "bfloat16"

    def contender(name: str, role: Any, player: str) -> Contender:
        start = partial(Worker, f"{PLAYERS}.{player}:play", work, dtype=dtype)
        return Contender(name, role, start, TOLERANCES[dtype], weights.forward_flops(work, role == "fastrl"))

    return Case(
        f"generation: {'a tiny model' if settings.smoke else MODELS[name][0]}, {dtype}, {work.prompts} "
        f"prompts of {work.prompt_tokens} tokens x {work.samples} samples, {work.new_tokens} new tokens",
        [
            contender("fastrl", "fastrl", "engine"),
            contender("transformers", "peer", "transformers"),
            *limits.gemm(settings, weights.forward_flops(work, shared=True)),
            *limits.bandwidth(settings, 4 * read * work.new_tokens),
        ],
        rounds=2,
        patience=30,
        notes=[LIMIT, NOT_COMPILED],
    )
