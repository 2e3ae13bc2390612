"""What the real-size stages share: random models of real shapes, the device's limits, and profiles."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_SIZES, sizes, strict=True)) | rest
    for name, sizes, rest in (
        ("toy", (32, 64, 1, 2, 1), _QWEN3 | {"vocab_size": 256, "head_dim": 16}),
        ("Qwen3-0.6B", (1024, 3072, 28, 16, 8), _QWEN3),
        ("Qwen3-1.7B", (2048, 6144, 28, 16, 8), _QWEN3),
        ("Qwen2.5-3B", (2048, 11008, 36, 16, 2), _QWEN3 | {"model_type": "qwen2"}),
        ("Qwen2.5-7B", (3584, 18944, 28, 28, 4), {"model_type": "qwen2", "vocab_size": 152_064}),
    )
}


def random_model(name: str, device: str, dtype: torch.dtype) -> Any:
    """Made on the device. Its weights are scaled so that log-probs are not nearly flat."""
    scale = SHAPES[name]["hidden_size"] ** -0.5
    config = AutoConfig.for_model(**SHAPES[name], max_position_embeddings=32_768, initializer_range=scale)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def numbers_tokenizer(vocab: int) -> Any:
    """Each token is written as its id."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(vocab)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = AddedToken("0", single_word=True)
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=ends, pad_token=ends)


def random_prompts(count: int, length: int, vocab: int, seed: int) -> list[list[int]]:
    return torch.randint(vocab, (count, length), generator=torch.Generator().manual_seed(seed)).tolist()


def multiplied_weights(model: Any) -> int:
    """How many numbers a token is multiplied by: all but an embedding that is only looked up."""
    return sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))


def cache_bytes_a_token(model: Any) -> int:
    return sum(2 * 2 * layer.self_attn.k_proj.out_features for layer in model.model.layers)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def limits(device: str) -> dict[str, float]:
    """Measured: the bytes a second that a copy reads and writes, and the rate of a bfloat16 product."""
    side = 8192 if device == "cuda" else 64
    a, b, c = (torch.randn(side, side, dtype=torch.bfloat16, device=device) for _ in range(3))
    source, target = a.repeat(8, 1), a.repeat(8, 1)

    def seconds(work: Callable[[], object]) -> float:
        work()
        start = now()
        for _ in range(10):
            work()
        return (now() - start) / 10

    return {
        "bytes_per_second": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
        "flops": 2 * side**3 / seconds(lambda: torch.mm(a, b, out=c)),
    }


def profiled(work: Callable[[], object], device: str, repeats: int = 1, kernels: int = 14) -> dict[str, Any]:
    """The device's busy time in one call, and the kernels that take most of it, in milliseconds."""
    with profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]) as result:
        for _ in range(repeats):
            work()
        now()
    times: dict[str, float] = {}
    for event in result.key_averages():
        micros = event.self_device_time_total if device == "cuda" else event.self_cpu_time_total
        times[event.key[:80]] = times.get(event.key[:80], 0) + micros / 1e3 / repeats
    top = sorted(times, key=times.__getitem__, reverse=True)[:kernels]
    return {"device_ms": round(sum(times.values()), 3), "kernels": {key: round(times[key], 3) for key in top}}


class Record(dict[str, Any]):
    """A report that is written out whenever it gains an entry, so that a time limit loses nothing."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.path.with_suffix(".partial").write_text(json.dumps(self))
        self.path.with_suffix(".partial").replace(self.path)
        print(key, json.dumps(value), flush=True)
