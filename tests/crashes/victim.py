"""Runs in a forked process: trains, and has something happen at a counted moment."""

import gc
import os
import resource
import signal
import sys
import traceback
from pathlib import Path

import forked

from fastrl import Learner
from fastrl.engine import Engine
from fastrl.run import checkpoints
from fastrl.run import folder as run_folder

PHASES = {  # the outermost of these functions on the stack says what the run is doing
    "warmed_up": "warm-up",
    "_evaluate": "evaluation",
    "sample": "step",
    "learn": "step",
    "log": "log",
    "write_checkpoint": "checkpoint",
    "write_config": "start",
    "write_final": "end",
    "write_summary": "end",
    "export": "model",
}


def watch(on_moment):
    """A moment comes before each change to the disk, each token, each pass and each update."""

    def moment(what, path=""):
        stack = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
        if "run_job" in stack:
            on_moment(next((PHASES[name] for name in reversed(stack) if name in PHASES), "start"), what, path)

    def audit(event, args):
        if event in ("os.remove", "os.rmdir") or (
            event in ("open", "os.mkdir", "os.rename") and str(args[0]).startswith("run")
        ):
            moment("append" if event == "open" and args[1] == "a" else event, str(args[0]))

    def announce(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: (moment(name), original(*args, **options))[1])

    sys.addaudithook(audit)
    for place in [(Engine, "step"), (Learner, "forward_backward"), (Learner, "step"), (Learner, "save")]:
        announce(*place)
    announce(checkpoints, "save_file")


def moments(line):
    seen = []
    watch(lambda phase, what, _: seen.append((phase, what)))
    result = forked.fastrl(line)
    assert result.status == 0, result.err
    return seen


def struck(line, number, fate):
    """SIGKILL strikes between writes. With SIGXFSZ the kernel kills it as suddenly, in the middle of one.

    With no signal that write fails, as on a full disk, and so does every larger one.
    """
    left = [number]

    def on_moment(phase, what, path):
        left[0] -= 1
        if left[0] != -1:
            return
        if fate == signal.SIGKILL:
            os.kill(os.getpid(), fate)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fate else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit = os.path.getsize(path) + 100 if what == "append" else 3000
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    watch(on_moment)
    return forked.fastrl(line)


def memory(line, steps):
    """Python's allocated blocks and the resident bytes, after each of these steps."""
    seen, log = [], run_folder.RunFolder.log

    def measuring(self, metrics, trajectories):
        log(self, metrics, trajectories)
        if metrics["step"] in steps:
            gc.collect()
            sys._clear_type_cache()  # which holds up to 4096 names
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            seen.append((sys.getallocatedblocks(), pages * resource.getpagesize()))

    run_folder.RunFolder.log = measuring
    with open(os.devnull, "w") as sys.stdout:
        assert forked.main(line.split()) == 0
    return seen
