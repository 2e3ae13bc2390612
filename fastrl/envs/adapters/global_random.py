"""A private stream of random numbers for code that draws from the global generators."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator
from typing import Any

PATIENCE_SECONDS = 10.0


class _Turns:
    """A lock that is taken from a holder who hangs, so that one stuck episode does not stop the rest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object | None = None
        self._since = 0.0

    def take(self, holder: object) -> None:
        with self._changed:
            while self._holder and (left := self._since + PATIENCE_SECONDS - time.monotonic()) > 0:
                self._changed.wait(left)
            self._holder, self._since = holder, time.monotonic()

    def holds(self, holder: object) -> bool:
        return self._holder is holder

    def give_up(self, holder: object) -> None:
        with self._changed:
            if self.holds(holder):
                self._holder = None
                self._changed.notify()


_TURNS = _Turns()


class GlobalRandom:
    """Inside `lent`, `random` and `numpy.random` continue this object's streams."""

    def __init__(self) -> None:
        self._states: Any = None

    @contextlib.contextmanager
    def lent(self, seed: int | None = None) -> Iterator[None]:
        import numpy as np

        _TURNS.take(self)
        outside = random.getstate(), np.random.get_state()
        try:
            if seed is None and self._states:
                random.setstate(self._states[0])
                np.random.set_state(self._states[1])
            else:
                random.seed(seed)
                np.random.seed(seed)
            yield
        finally:
            if _TURNS.holds(self):
                self._states = random.getstate(), np.random.get_state()
                random.setstate(outside[0])
                np.random.set_state(outside[1])
            _TURNS.give_up(self)


def narrowed(seed: int | None) -> int | None:
    """NumPy's global generator takes 32 bits. A seed that fits is kept, to match the peer's own."""
    if seed is None:
        return None
    return int(seed) if 0 <= seed < 2**32 else random.Random(f"{seed}").getrandbits(32)
