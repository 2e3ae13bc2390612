"""The graders' process. It is run by path, imports a library once, and grades in a fork of itself.

So an answer that has to be killed costs a new fork, and not a new import.
"""

import importlib
import json
import os
import pickle
import resource
import runpy
import signal
import sys
from typing import Any

_FINISHED = 86  # an exit status that no answer gives by chance


def main(module: str, warm_up: str, python_child: str, limits: list[int], path: list[str]) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):  # a grader may print, and an answer may call input()
        os.dup2(nothing, stream)

    def reply(value: Any) -> None:
        os.write(replies, json.dumps(value).encode() + b"\n")

    sys.path += path
    try:
        importlib.import_module(module)
        exec(warm_up)  # parsers that load on first use would do so within an answer's time
        confinement = runpy.run_path(python_child)
    except Exception as error:
        return reply(_show(error))
    greeted = False
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _FINISHED:
            return
        greeted = True
        reply(None)

    confinement["limit"](resource.RLIM_INFINITY, *limits)
    confinement["stay_one_process"]()
    if not greeted:
        reply(True)
    while requests.peek(1):
        try:
            function, args, seconds = pickle.load(requests)
            # Counts only this process's own work, so that a busy machine changes no score. It kills.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            result: float | str = float(function(*args))
        except BaseException as error:
            result = _show(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        reply(result)
    os._exit(_FINISHED)


def _show(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
