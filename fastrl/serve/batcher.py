"""Carries requests from the server's event loop to the thread that steps the engine, and tokens back."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from fastrl.engine import Completion, Engine, SamplingParams
from fastrl.serve.errors import ApiError

MAX_QUEUE = 4096  # completions that are running or waiting
STREAM_SECONDS = 0.025  # between a stream's chunks: a chunk for each token would outweigh a GPU's step


@dataclass(eq=False)
class Job:
    """What one HTTP request asks of the engine: `params.n` choices for each prompt."""

    prompts: Sequence[list[int]]
    params: SamplingParams
    streamed: bool = False
    drawn: list[Completion] = field(default_factory=list)  # by choice; while running, only if streamed
    sent: list[Completion] = field(default_factory=list)  # as much of `drawn` as the client has been given
    error: ApiError | None = None
    running: bool = False
    abandoned: bool = False  # its request ended with nothing sent
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def size(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def finished(self) -> bool:
        drawn = self.drawn
        return bool(drawn) and all(choice.finish_reason for choice in drawn)

    def receive(self, groups: Iterable[Iterable[Completion]]) -> None:
        """Takes a group for each different prompt, and deals it out among that prompt's copies."""
        prompts = [*map(tuple, self.prompts)]
        left = dict(zip(dict.fromkeys(prompts), map(iter, groups), strict=True))
        self.drawn = [next(left[prompt]) for prompt in prompts for _ in range(self.params.n)]


class Batcher:
    """`submit` belongs to the event loop and `step` to the engine's thread. Any thread may call the rest."""

    def __init__(self, engine: Engine, max_queue: int = MAX_QUEUE) -> None:
        self._engine, self._max_queue = engine, max_queue
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._queued = 0
        self._jobs: dict[Job, dict[int, list[Completion] | None]] = {}  # each request, and its result
        self._owners: dict[int, Job] = {}
        self._changed: list[Job] = []
        self._next_chunk = 0.0

    @property
    def queued(self) -> int:
        """How many completions are running or waiting."""
        return self._queued

    def submit(self, job: Job) -> None:
        if job.size > self._max_queue:
            raise ApiError(400, f"{job.size} completions are more than the queue's {self._max_queue}", "n")
        with self._lock:
            if self._queued + job.size > self._max_queue:
                message = f"the queue is full: it holds {self._queued} of {self._max_queue} completions"
                raise ApiError(429, message, code="rate_limit_exceeded")
            self._queued += job.size
        self._loop, job.running = asyncio.get_running_loop(), True
        self._orders.put(functools.partial(self._start, job))

    def cancel(self, job: Job, error: ApiError | None = None) -> None:
        if job.running:
            self._orders.put(functools.partial(self._end, job, error))

    def wake(self) -> None:
        """Ends a `step` that is waiting for work."""
        self._orders.put(lambda: None)

    def step(self, patience: float) -> None:
        """Advances all jobs by a token. With none, waits this many seconds for one."""
        try:
            self._obey(0.0 if self._jobs else patience)
            if self._jobs:
                self._hand_out(self._engine.step())
        finally:
            self._notify()

    def abort(self, error: ApiError) -> None:
        """Ends all jobs with this error."""
        self._obey(0.0)
        for job in list(self._jobs):
            self._end(job, error)
        self._notify()

    def _obey(self, patience: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._orders.get(patience > 0, patience)()
            while True:
                self._orders.get_nowait()()

    def _start(self, job: Job) -> None:
        self._jobs[job] = {}
        requests = self._jobs[job]
        try:
            # Draws are keyed by the prompt, so its copies must be one request to differ.
            for prompt, copies in Counter(map(tuple, job.prompts)).items():
                request = self._engine.submit(prompt, replace(job.params, n=copies * job.params.n))
                requests[request], self._owners[request] = None, job
        except (TypeError, ValueError) as error:
            self._end(job, ApiError(400, str(error)))

    def _hand_out(self, finished: dict[int, list[Completion]]) -> None:
        for request, completions in finished.items():
            job = self._owners.pop(request)
            results = self._jobs[job]
            results[request] = completions
            if all(results.values()):
                job.receive(group or () for group in results.values())
                self._end(job)
        if (now := time.monotonic()) >= self._next_chunk:
            self._next_chunk = now + STREAM_SECONDS
            for job, results in self._jobs.items():
                if job.streamed:
                    job.receive(group or self._engine.partial(request) for request, group in results.items())
                    self._changed.append(job)

    def _end(self, job: Job, error: ApiError | None = None) -> None:
        if (requests := self._jobs.pop(job, None)) is None:
            return
        if unfinished := [request for request in requests if self._owners.pop(request, None)]:
            self._engine.cancel(*unfinished)
        with self._lock:
            self._queued -= job.size
        job.error, job.running = error, False
        self._changed.append(job)

    def _notify(self) -> None:
        """Wakes the event loop once, however many jobs have news."""
        changed, self._changed = self._changed, []

        def wake() -> None:
            for job in changed:
                job.changed.set()

        if changed and self._loop:
            self._loop.call_soon_threadsafe(wake)
