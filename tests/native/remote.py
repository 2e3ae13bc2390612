"""Stands in for the compiled module: sends each call to driver.cpp, with the memory that it may touch."""

import array
import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastrl.ops.backends import cpu

# In the order of csrc/view.h, and of driver.cpp.
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.bool]


def _structs():
    """Each struct of decoder.h, as the type of each field in the order that they are filled."""
    header = re.sub("//.*", "", (Path(__file__).parents[2] / "csrc/cpu/decoder.h").read_text())
    return {
        struct: {name: re.search(rf"(\w+) (\w+, )*{name}[,;]", body)[1] for name in re.findall(r"\w+", names)}
        for struct, body, names in re.findall(
            r"struct (\w+) {((?:(?!struct ).)*?)FASTRL_FIELDS\((.*?)\)", header, re.S
        )
    }


STRUCTS = _structs()


def _flat(kind, value):
    """A dict's values as driver.cpp reads that struct."""
    if kind == "Layers":
        return (len(value), *(item for layer in value for item in _flat("Layer", layer)))
    if kind not in STRUCTS:
        return (value,)
    return tuple(
        item
        for name, own in STRUCTS[kind].items()
        for item in ((0,) if value.get(name) is None else (1, *_flat(own, value[name])))
    )


class DriverDied(Exception):
    pass


class RemoteKernels:
    def __init__(self, command, environment):
        self.command, self.environment, self.called = command, environment, set()
        self._start()

    def _start(self):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
        )
        words = self.process.stdout.readline().decode().split()
        if not words:
            raise DriverDied(self.close())
        self.lanes, self.panel_width, self.names = int(words[0]), int(words[1]), words[2:]
        for name in self.names:
            setattr(self, name, functools.partial(self._call, name))

    def close(self):
        """Gives the driver's last words."""
        self.process.communicate()
        with self.errors:
            self.errors.seek(0)
            return f"status {self.process.returncode}\n{self.errors.read()}"

    @contextlib.contextmanager
    def installed(self, threads):
        """Makes the ops, the engine and the training layer run on this build."""
        structs = {name: functools.partial(_flat, name) for name in ("Decoder", "Step")}
        native = SimpleNamespace(**vars(cpu.native) | structs)
        with pytest.MonkeyPatch.context() as patch:
            for name in self.names:
                patch.setattr(cpu, name, functools.partial(self._call, name, threads))
            patch.setattr(cpu, "threads", lambda: threads)
            patch.setattr(cpu, "active", self)
            patch.setattr(cpu, "native", native)
            self.called.clear()
            yield self

    def _call(self, name, *args):
        self.called.add(name)
        values = [value for arg in args for value in (arg if isinstance(arg, tuple) else [arg])]
        spans = _spans([value for value in values if torch.is_tensor(value) and value.numel()])
        buffers = [(ctypes.c_char * (end - start)).from_address(start) for start, end in spans]
        message = [array.array("d", [self.names.index(name), len(buffers)])]
        for buffer in buffers:
            message += [array.array("d", [len(buffer)]), buffer]
        message.append(array.array("d", [number for value in values for number in _numbers(value, spans)]))
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.writelines(message)
            self.process.stdin.flush()
        if not self.process.stdout.read(1):
            last_words = self.close()
            self._start()  # for the tests that follow
            raise DriverDied(f"in {name}, with {last_words}")
        for buffer in buffers:
            self.process.stdout.readinto(buffer)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return [tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize]


def _spans(tensors):
    """The address ranges that the tensors lie in. Those that overlap share one, so aliases stay aliases."""
    spans = []
    for start, end in sorted(map(_extent, tensors)):
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return spans


def _numbers(value, spans):
    if value is None:
        return [-1, 0, 0, 0]
    if not torch.is_tensor(value):
        return [value]
    address = value.data_ptr() if value.numel() else 0
    places = ((i, address - start) for i, (start, end) in enumerate(spans) if start <= address < end)
    axes = [number for axis in zip(value.shape, value.stride(), strict=True) for number in axis]
    return [*next(places, (-1, 0)), DTYPES.index(value.dtype), value.dim(), *axes]
