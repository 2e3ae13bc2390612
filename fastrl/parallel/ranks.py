"""A group of processes that all run the same program. One process is a group of one.

They meet in `gather`, where a rank that has failed hands in its error instead of a value, so that no other
waits for it in vain.
"""

import atexit
import contextlib
import functools
import os
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastrl.models.loading import resolve_device

T = TypeVar("T")

# A rank that dies closes its connections, so no failure is found by waiting for these.
TENSOR_TIMEOUT, MESSAGE_TIMEOUT = timedelta(hours=1), timedelta(days=30)
_SHARED = "_fastrl_raised_on_all_ranks"


def process_count() -> int:
    """Returns how many processes torchrun, or the script's own process group, has started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


class Ranks:
    """The processes of one job. Every rank must make the same calls, in the same order."""

    def __init__(self, device: torch.device, messages: Any = None) -> None:
        self.device = device
        self.rank, self.size = (0, 1) if messages is None else (dist.get_rank(), dist.get_world_size())
        self.broken = False  # whether the ranks are out of step, and can only exit
        self._messages = messages

    @classmethod
    def join(cls, device: str | torch.device = "auto") -> "Ranks":
        """Connects to the other processes, if there are any, and chooses this rank's device."""
        return cls.alone(device) if process_count() == 1 else _connect(_own_device(str(device)))

    @classmethod
    def alone(cls, device: str | torch.device = "auto") -> "Ranks":
        """Returns a group of this process only, whatever started it."""
        return cls(resolve_device(device))

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, or raises the error of a rank that has failed inside `together`."""
        if self.size == 1:
            return [value]
        values = self._exchange(value)
        for rank, theirs in enumerate(values):
            if isinstance(theirs, _Failure):
                setattr(theirs.error, _SHARED, True)
                theirs.error.add_note(f"Rank {rank} stopped the run.")
                raise theirs.error from RuntimeError(f"on rank {rank}:\n{theirs.trace}")
        return values

    def first(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0 only, and gives every rank its result or its error."""
        if self.broken and not self.rank:  # what it holds may still be worth saving
            return function()
        with self.together():
            result: Any = self.gather(None if self.rank else function())[0]
        return result

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""
        if self.size > 1:
            self._for_each(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by that of rank 0."""
        if self.size > 1:
            self._for_each(tensors, functools.partial(dist.broadcast, src=0))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises an error of any rank on all of them, which are then still in step. Blocks may be nested."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not self.broken and not _is_shared(error):
                if _is_disconnection(error):  # in a collective of torch's own, such as a checkpoint's
                    self.broken = True
                    raise self._lost() from error
                with contextlib.suppress(ConnectionError):
                    self._exchange(_Failure.of(error))
                setattr(error, _SHARED, True)
                error.add_note(f"Rank {self.rank} stopped the run.")
            raise
        self.gather(None)

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Surrounds code with collectives of its own, inside which the others could not hear of an error."""
        self.gather(None)
        try:
            yield
        except BaseException as error:
            self.broken = self.size > 1
            if _is_disconnection(error):
                raise self._lost() from error
            raise

    def _for_each(self, tensors: Sequence[Tensor], collective: Callable[..., Any]) -> None:
        self.gather(None)
        with self._connected():
            started = [
                collective(x, group=self._messages if x.is_cpu else None, async_op=True) for x in tensors
            ]
            for work in started:
                work.wait()

    def _exchange(self, value: Any) -> list[Any]:
        own, everyone = pickle.dumps(value), [b""] * self.size  # what cannot be sent fails before the others
        with self._connected():
            dist.all_gather_object(everyone, own, self._messages)
        return [pickle.loads(data) for data in everyone]

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        if self.broken:
            raise self._lost()
        try:
            yield
        except BaseException as error:
            self.broken = True
            if isinstance(error, RuntimeError):
                raise self._lost() from error
            raise

    def _lost(self) -> ConnectionError:
        return ConnectionError(f"rank {self.rank} has lost contact with the others: one has failed or died")


class _Failure(NamedTuple):
    error: BaseException
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "_Failure":
        trace = "".join(traceback.format_exception(error))
        try:
            return cls(pickle.loads(pickle.dumps(error)), trace)
        except Exception:  # not every exception can be sent
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), trace)


def _is_disconnection(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)  # gloo has no error type


def _is_shared(error: BaseException | None) -> bool:
    """Tells whether every rank is raising this error, or the one that it was raised `from`."""
    return error is not None and (hasattr(error, _SHARED) or _is_shared(error.__cause__))


def _own_device(setting: str) -> torch.device:
    """Also makes it the device that "cuda" and "auto" mean, before anything is allocated on another."""
    if setting.startswith("cuda") or (setting == "auto" and torch.cuda.is_available()):
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if setting not in ("auto", "cuda", f"cuda:{index}"):
            raise ValueError(f"each rank takes a GPU of its own, not {setting}: set CUDA_VISIBLE_DEVICES")
        if index >= count:
            raise ValueError(f"there are more ranks on this machine than its {count} GPUs")
        torch.cuda.set_device(index)
    return resolve_device(setting)


@functools.cache
def _connect(device: torch.device) -> Ranks:
    """Runs once for a process, which may then train several times. A script's own process group will do."""
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TENSOR_TIMEOUT)
    ranks = Ranks(device, dist.new_group(backend="gloo", timeout=MESSAGE_TIMEOUT))
    if ours:
        atexit.register(lambda: ranks.broken or not dist.is_initialized() or dist.destroy_process_group())
    return ranks
