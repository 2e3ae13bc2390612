"""`train`, in each of the processes that torchrun has started."""

import contextlib
import functools
import operator
import time
import warnings
from typing import Any

from fastrl.train.config import TrainConfig
from fastrl.train.distributed.collecting import unshown_warnings
from fastrl.train.distributed.loops import ParallelLoop, ShardedLoop
from fastrl.train.distributed.ranks import Ranks
from fastrl.train.job import run_job
from fastrl.train.memory import recycling_memory
from fastrl.train.progress import Display
from fastrl.train.run_folder import RunFolder
from fastrl.train.tasks import Task
from fastrl.train.warm_up import warmed_up

GRACE_SECONDS = 2.0  # for rank 0 to say what went wrong: once any rank has exited, torchrun ends the rest


def train_on_ranks(ranks: Ranks, config: TrainConfig, task: Task, **options: bool) -> dict[str, Any]:
    """Every rank returns the summary. Only rank 0 raises the error that stops a run; the others exit."""
    ranks.subject = functools.partial(_make_loop, ranks, task)
    try:
        with ranks.signals:
            return _follow(ranks) if ranks.rank else _lead(ranks, config, task, options)
    finally:
        ranks.subject = None


def _make_loop(ranks: Ranks, task: Task, config: TrainConfig) -> None:
    ranks.subject = (ShardedLoop if config.fsdp else ParallelLoop)(config, task, ranks)


def _lead(ranks: Ranks, config: TrainConfig, task: Task, options: dict[str, bool]) -> dict[str, Any]:
    def build(run: RunFolder, display: Display) -> ParallelLoop:
        with ranks.signals.allowed():
            start = warmed_up(config, [task], run, display)
        ranks.call(operator.call, start)
        loop: ParallelLoop = ranks.subject
        return loop

    summary = None
    try:
        summary = run_job(config, build, leads_ranks=True, **options)
        return summary
    finally:
        with contextlib.suppress(ConnectionError):
            ranks.dismiss(summary)


def _follow(ranks: Ranks) -> dict[str, Any]:
    with recycling_memory(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: unshown_warnings.append(str(message))
        summary: dict[str, Any] | None = ranks.serve()
    if summary is None:
        time.sleep(GRACE_SECONDS)
        raise SystemExit(1)
    return summary
