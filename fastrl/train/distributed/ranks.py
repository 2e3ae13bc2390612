"""How the processes of a run work together.

Rank 0 runs the job as a lone process would, and has the others join in each piece of work. They meet in
`gather`, where a rank that has failed hands in its error instead of a value, so nobody waits for it in vain.
"""

import atexit
import contextlib
import functools
import os
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastrl.models.loading import resolve_device
from fastrl.train.stopping import HeldSignals

# A rank that dies closes its connections, so no failure is found by waiting for these.
TENSOR_TIMEOUT, MESSAGE_TIMEOUT = timedelta(hours=1), timedelta(days=30)


class Failure(NamedTuple):
    error: BaseException
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        try:
            return cls(pickle.loads(pickle.dumps(error)), trace)
        except Exception:  # not every exception can be sent
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), trace)


def own_device(setting: str) -> torch.device:
    """Also makes it the one that "cuda" and "auto" mean, before anything is allocated on another."""
    if setting.startswith("cuda") or (setting == "auto" and torch.cuda.is_available()):
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if setting not in ("auto", "cuda"):
            raise ValueError(f"each rank takes a GPU of its own, not {setting}: set CUDA_VISIBLE_DEVICES")
        if index >= count:
            raise ValueError(f"there are more ranks on this machine than its {count} GPUs")
        torch.cuda.set_device(index)
    return resolve_device(setting)


@functools.cache
def connect(device: torch.device) -> "Ranks":
    """Once for a process, which may then train several times. A script's own process group will do."""
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TENSOR_TIMEOUT)
    ranks = Ranks(device, dist.new_group(backend="gloo", timeout=MESSAGE_TIMEOUT))
    if ours:
        atexit.register(lambda: ranks.broken or not dist.is_initialized() or dist.destroy_process_group())
    return ranks


class Ranks:
    def __init__(self, device: torch.device, messages: Any) -> None:
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.subject: Any = None  # this rank's first argument to what is called
        self.signals = HeldSignals()
        self.broken = False  # the ranks are out of step, and can only exit
        self._messages = messages
        self._all_know = False  # that the present call has failed

    def call(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """For rank 0: `function(subject, *args)` on every rank. Returns the results, or raises an error."""
        self._broadcast((function, args))
        return self._run(function, args)

    def dismiss(self, outcome: Any) -> None:
        """For rank 0: makes `serve` return this."""
        self._broadcast((None, outcome))

    def serve(self) -> Any:
        """For the others."""
        while True:
            function, args = self._broadcast(None)
            if function is None:
                return args
            try:
                self._run(function, args)
            except BaseException:
                if self.broken:  # else rank 0 has the error, and may yet want the run saved
                    raise

    def gather(self, value: Any) -> list[Any]:
        """Within a call: each rank's value."""
        values = self._exchange(value)
        for rank, theirs in enumerate(values):
            if isinstance(theirs, Failure):
                self._all_know = True
                theirs.error.add_note(f"Rank {rank} stopped the run.")
                raise theirs.error from RuntimeError(f"on rank {rank}:\n{theirs.trace}")
        return values

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Within a call: replaces each by its sum over the ranks."""
        self.gather(None)
        with self._connected():
            groups = [self._messages if tensor.is_cpu else None for tensor in tensors]
            sums = [dist.all_reduce(x, group=g, async_op=True) for x, g in zip(tensors, groups, strict=True)]
            for work in sums:
                work.wait()

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Around code that has collectives of its own, in which the others could not hear of an error."""
        self.gather(None)
        try:
            yield
        except BaseException as error:
            self.broken = True
            if isinstance(error, dist.DistError) or "gloo/transport" in str(error):  # gloo has no error type
                raise self._lost() from error
            raise

    def _run(self, function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
        self._all_know = False
        try:
            return self.gather(function(self.subject, *args))
        except BaseException as error:
            if not (self._all_know or self.broken):
                with contextlib.suppress(ConnectionError):
                    self._exchange(Failure.of(error))
            raise

    def _exchange(self, value: Any) -> list[Any]:
        own, everyone = pickle.dumps(value), [b""] * self.size  # what cannot be sent fails before the others
        with self._connected():
            dist.all_gather_object(everyone, own, self._messages)
        return [pickle.loads(data) for data in everyone]

    def _broadcast(self, message: Any) -> Any:
        box = [pickle.dumps(message)]
        with self._connected():
            dist.broadcast_object_list(box, 0, self._messages)
        return pickle.loads(box[0]) if self.rank else message

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        if self.broken:
            raise self._lost()
        try:
            yield
        except RuntimeError as error:
            self.broken = True
            raise self._lost() from error

    def _lost(self) -> ConnectionError:
        return ConnectionError(f"rank {self.rank} has lost contact with the others: one has failed or died")
