"""Decode steps against the time to read their bytes, and graphs in episodes. Usage: DEVICE REPORT SHAPE..."""

import random
import sys
from typing import Any

import gpu_models as models
import torch

from fastrl import Engine, SamplingParams

# Prompts, samples of each, the prompts' tokens, and the tokens drawn before the timing starts.
CASES = [(8, 8, 256, 128), (32, 8, 256, 128), (32, 8, 2048, 128), (32, 8, 256, 768)]
TOY_CASES = [(2, 2, 16, 2)]


def decode(engine: Engine, model: Any, case: tuple[int, int, int, int], rate: float) -> dict[str, Any]:
    prompts, group, length, drawn = case
    timed = 32 if engine.device.type == "cuda" else 2
    params = SamplingParams(n=group, max_tokens=drawn + 2 * prompts + 4 * timed, ignore_eos=True, seed=0)
    requests = [engine.submit(ids, params) for ids in models.random_prompts(prompts, length, engine.vocab, 0)]
    while len(engine.partial(requests[-1])[0].token_ids) < drawn:
        engine.step()
    own = sum(len(sample.token_ids) + timed / 2 for request in requests for sample in engine.partial(request))
    start = models.now()
    for _ in range(timed):
        engine.step()
    seconds = (models.now() - start) / timed
    # A prompt's keys and values count once for its whole group.
    least = (
        2 * models.multiplied_weights(model) + (prompts * length + own) * models.cache_bytes_a_token(model)
    ) / rate
    profile = models.profiled(engine.step, engine.device.type, repeats=timed // 2, kernels=10)
    engine.cancel(*requests)
    return {"ms": 1e3 * seconds, "read_ms": 1e3 * least, "over_read": seconds / least, **profile}


def episodes(engine: Engine, count: int, turns: int, longest: int) -> dict[str, Any]:
    """Three rollouts with the cache dropped between them, as in training. Turns end at all sorts of steps."""
    rng, report = random.Random(0), {"seconds": [], "steps": [], "replays": [], "captures": []}
    graphs = getattr(engine._core.runner, "graphs", None)

    def ask(history: list[int]) -> int:
        observation = rng.choices(range(engine.vocab), k=rng.randint(2, longest))
        return engine.submit(
            history + observation, SamplingParams(max_tokens=rng.randint(2, longest), ignore_eos=True)
        )

    for _ in range(3):
        start, steps, before = models.now(), 0, (graphs.replays, graphs.captures) if graphs else (0, 0)
        left = {ask([1] * 4 * longest): turns - 1 for _ in range(count)}
        while left:
            steps += 1
            for request, (reply,) in engine.step().items():
                if more := left.pop(request):
                    left[ask(reply.prompt_token_ids + reply.token_ids)] = more - 1
        counts = (graphs.replays - before[0], graphs.captures - before[1]) if graphs else (0, 0)
        for key, value in zip(report, (models.now() - start, steps, *counts), strict=True):
            report[key].append(value)
        engine.suspend(engine.forget)
    return report | {"captured_twice": graphs.captures - len(graphs.captured) if graphs else 0}


def main(device: str, path: str, *names: str) -> None:
    report, real = models.Record(path), device == "cuda"
    report["limits"] = models.limits(device)
    for name in names:
        model = models.random_model(name, device, torch.bfloat16)
        engine = Engine(model, dtype="bfloat16")
        for case in CASES if real else TOY_CASES:
            label = "{} decode, {} x {} rows, {} + {} tokens".format(name, *case)
            report[label] = decode(engine, model, case, report["limits"]["bytes_per_second"])
        report[f"{name} episodes"] = episodes(engine, *((64, 5, 64) if real else (2, 2, 3)))
        del model, engine
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
