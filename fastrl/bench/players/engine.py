"""Generation by fastrl."""

import functools
from typing import Any

from fastrl.bench.serving import Turns, check_prompts, serve_generation
from fastrl.engine import Engine, SamplingParams, building
from fastrl.models.loading import load_model


def play(turns: Turns, dtype: str, backend: str | None = None) -> None:
    workload = turns.workload
    if backend:  # the engine has no setting for this: it takes the first that works
        builder: Any = building
        builder.GpuRunner = functools.partial(builder.GpuRunner, backend=backend)
    budget = 2 << 30 if workload.device == "cuda" else None  # several engines share the GPU
    engine = Engine(
        load_model(workload.folder, "auto"), dtype=dtype, device=workload.device, cache_bytes=budget
    )

    def generate(prompts: list[list[int]], samples: int, tokens: int, greedy: bool) -> list[list[int]]:
        params = SamplingParams(n=samples, max_tokens=tokens, temperature=float(not greedy), ignore_eos=True)
        return [completion.token_ids for group in engine.generate(prompts, params) for completion in group]

    firsts = engine.generate(check_prompts(workload), SamplingParams(max_tokens=1, temperature=0))
    serve_generation(turns, generate, dtype == "float32", top_logp=[one.logprobs[0] for (one,) in firsts])
