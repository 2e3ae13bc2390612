"""The pairs that every DPO trainer gets."""

from dataclasses import replace

from fastrl.bench.players import task
from fastrl.bench.workload import Workload
from fastrl.models.loading import load_tokenizer


def rows(workload: Workload) -> list[dict[str, str]]:
    """For every step. With the end token that a trainer adds, each answer has `new_tokens`."""
    prompt, answer = workload.prompt_tokens, workload.new_tokens - 1
    texts = task.prompts(
        replace(workload, prompt_tokens=prompt + 2 * answer), load_tokenizer(workload.folder)
    )
    parts = {"prompt": slice(prompt), "chosen": slice(prompt, -answer), "rejected": slice(-answer, None)}
    return [{name: " " + " ".join(text.split()[part]) for name, part in parts.items()} for text in texts]
