"""A model that plays a part: a student, a user, an opponent."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace

from fastrl.engine import Engine, SamplingParams
from fastrl.types import Prompt


class Responder:
    """A `Sampler` on an engine of its own. Threads that call it at the same time are decoded together."""

    def __init__(self, engine: Engine, params: SamplingParams | None = None) -> None:
        self._engine, self._params = engine, replace(params or SamplingParams(), n=1)
        self._lock = threading.Lock()
        self._door = (
            threading.Lock()
        )  # held while waiting for the lock, so that a stepper cannot starve others
        self._replies: dict[int, str] = {}

    def __call__(self, prompt: Prompt, seed: int | None = None) -> str:
        params = self._params if seed is None else replace(self._params, seed=seed)
        with self._turn():
            request = self._engine.submit(prompt, params)
        try:
            while request not in self._replies:
                with self._turn():
                    if request not in self._replies:
                        self._replies |= {key: done[0].text for key, done in self._engine.step().items()}
            return self._replies.pop(request)
        finally:
            with self._turn():
                self._engine.cancel(request)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with self._door:
                held.enter_context(self._lock)
            yield
