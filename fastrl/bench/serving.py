"""A worker process's side of taking turns. Only the standard library: peers' own interpreters import this."""

import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from fastrl.bench.workload import Workload

# (prompts, samples of each, new tokens, greedy) -> completions, prompt by prompt
Generate = Callable[[list[list[int]], int, int, bool], list[list[int]]]
CHECK_TOKENS = 8


class Turns:
    """A player calls `ready` once, then `begin` and `end` around each turn, until `begin` exits."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # whatever a library prints goes to the log

    def ready(self, outputs: dict[str, Any]) -> None:
        if cuda := self._cuda():
            cuda.reset_peak_memory_stats()
        self.reply(outputs=outputs)

    def begin(self) -> None:
        if not sys.stdin.readline():
            raise SystemExit
        self._start = time.perf_counter()

    def end(self) -> None:
        if cuda := self._cuda():
            cuda.synchronize()
        seconds = time.perf_counter() - self._start
        self.reply(seconds=seconds, device_bytes=cuda.max_memory_allocated() if cuda else None)

    def reply(self, **message: Any) -> None:
        print(json.dumps(message), file=self._replies)

    def _cuda(self) -> Any:
        return importlib.import_module("torch").cuda if self.workload.device == "cuda" else None


def check_prompts(workload: Workload) -> list[list[int]]:
    return workload.prompt_ids(0, CHECK_TOKENS)


def serve_generation(turns: Turns, generate: Generate, exact: bool = True, **outputs: Any) -> None:
    """If `exact`, the player's greedy tokens are among the outputs that must agree."""
    workload = turns.workload
    if exact:
        outputs["greedy tokens"] = generate(check_prompts(workload), 1, CHECK_TOKENS, True)
    if workload.device == "cuda":  # kernels and graphs are built for each shape, and a whole batch is cheap
        generate(workload.prompt_ids(1), workload.samples, workload.new_tokens, False)
    else:
        generate(workload.prompt_ids(1, CHECK_TOKENS), workload.samples, 3, False)
    turns.ready(outputs)
    for turn in range(2, sys.maxsize):
        prompts = workload.prompt_ids(turn)
        turns.begin()
        workload.check(generate(prompts, workload.samples, workload.new_tokens, False))
        turns.end()


def main() -> None:
    player, workload, options = json.loads(sys.stdin.readline())
    turns = Turns(Workload(**workload))
    module, _, function = player.partition(":")
    try:
        getattr(importlib.import_module(module), function)(turns, **options)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, ModuleNotFoundError):
            turns.reply(absent=f"{error.name} is not installed")
        else:
            turns.reply(error=f"{type(error).__name__}: {error}")
