"""Generation by vLLM's CPU build, in its own environment."""

import os
import sys
from pathlib import Path

from fastrl.bench.serving import CHECK_TOKENS, Turns, serve_generation


def play(turns: Turns, compiled: bool) -> None:
    workload = turns.workload
    cores = sorted(os.sched_getaffinity(0))[: workload.threads]
    os.environ.update(
        VLLM_CPU_OMP_THREADS_BIND=",".join(map(str, cores)),  # left alone, it holds a core back
        VLLM_CPU_KVCACHE_SPACE="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
    )
    if (openmp := Path(sys.prefix, "lib", "libiomp5.so")).exists():
        os.environ["LD_PRELOAD"] = str(openmp)  # vLLM asks for it on x86, for the processes that it starts
    from vllm import LLM, SamplingParams

    engine = LLM(
        workload.folder,
        dtype="float32",
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        enforce_eager=not compiled,
        max_num_seqs=workload.sequences,
        max_model_len=max(workload.prompt_tokens + workload.new_tokens, 2 * CHECK_TOKENS) + 1,
    )

    def generate(prompts: list[list[int]], samples: int, tokens: int, greedy: bool) -> list[list[int]]:
        params = SamplingParams(
            n=samples, max_tokens=tokens, temperature=float(not greedy), ignore_eos=True, detokenize=False
        )
        results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return [list(output.token_ids) for result in results for output in result.outputs]

    serve_generation(turns, generate)
