"""The program that the python tool starts: it limits itself, then runs the code on its standard input.

Arguments: CPU seconds, bytes of memory, bytes in a file, and the folders of installed packages.
"""

import ast
import contextlib
import ctypes
import errno
import os
import resource
import site
import struct
import sys

# Linux's names for a machine: its audit number, clone, and the calls that are refused outright.
_MACHINES = {
    "x86_64": (0xC000003E, 56, [57, 58, 29, 319]),  # fork, vfork, shmget, memfd_create
    "aarch64": (0xC00000B7, 220, [194, 279]),  # shmget, memfd_create
}
_CLONE3, _CLONE_THREAD, _X32_CALLS = 435, 0x10000, 0x40000000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def limit(seconds: int, memory_bytes: int, file_bytes: int) -> None:
    for kind, most in [
        (resource.RLIMIT_CPU, seconds),  # ends it even if the trainer is gone
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ]:
        with contextlib.suppress(ValueError):  # the limit is lower already, or this system lacks it
            resource.setrlimit(kind, (most, most))


def stay_one_process() -> None:
    """Each new process would get a memory limit of its own, and RLIMIT_NPROC does not bind root."""
    if sys.platform != "linux" or os.uname().machine not in _MACHINES:
        return
    machine, clone, refused = _MACHINES[os.uname().machine]
    load, if_equal, if_at_least, if_set, answer = 0x20, 0x15, 0x35, 0x45, 0x06  # classic BPF
    allow, refuse, absent = (
        (answer, 0, 0, k) for k in (0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS)
    )
    program = [(load, 0, 0, 4), (if_equal, 1, 0, machine), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, _X32_CALLS), refuse]
    program += [(if_equal, 0, 1, _CLONE3), absent]  # its flags cannot be read here; libc then tries clone
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    program += [(if_equal, 0, 3, clone), (load, 0, 0, 16), (if_set, 1, 0, _CLONE_THREAD), refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    if prctl(_PR_SET_NO_NEW_PRIVS, *map(word, (1, 0, 0, 0))) or prctl(
        _PR_SET_SECCOMP, word(_MODE_FILTER), header
    ):
        raise OSError(ctypes.get_errno(), "seccomp is not available")


def run(source: str) -> None:
    """As in a notebook, the value of a last expression is printed."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        body = ast.parse(source, "<code>").body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), "<code>", "exec"), vars(module))
        exec(compile(ast.Interactive(last), "<code>", "single"), vars(module))
    except Exception as error:
        line, trace = None, error.__traceback__
        while trace:
            if trace.tb_frame.f_code.co_filename == "<code>":
                line = trace.tb_lineno
            trace = trace.tb_next
        sys.exit(f"{f'line {line}: ' if line else ''}{type(error).__name__}: {error}".removesuffix(": "))


if __name__ == "__main__":
    limit(*map(int, sys.argv[1:4]))
    stay_one_process()
    sys.path += sys.argv[4:]
    sys.argv = [""]
    site.setquit()
    run(sys.stdin.buffer.read().decode())
