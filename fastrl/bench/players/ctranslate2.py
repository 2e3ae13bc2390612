"""Generation by CTranslate2."""

import json
from pathlib import Path

import ctranslate2

from fastrl.bench.serving import Turns, serve_generation


def play(turns: Turns, converted: str) -> None:
    generator = ctranslate2.Generator(converted, compute_type="float32", intra_threads=turns.workload.threads)
    words = json.loads(Path(converted, "vocabulary.json").read_text())

    def generate(prompts: list[list[int]], samples: int, tokens: int, greedy: bool) -> list[list[int]]:
        results = generator.generate_batch(
            [[words[token] for token in prompt] for prompt in prompts],
            include_prompt_in_result=False,  # each prompt runs once, in one pass, for all its hypotheses
            num_hypotheses=samples,
            sampling_topk=1 if greedy else 0,
            min_length=tokens,
            max_length=tokens,
            end_token=[0],
        )
        return [completion for result in results for completion in result.sequences_ids]

    serve_generation(turns, generate)
