"""Real processes at little cost: they are forked from a server that has done the slow imports once."""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import shlex
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest.mock import ANY, patch

import pytest
import torch

from fastrl.cli import main

PATIENCE = 600  # seconds; only a hang takes so long
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["fork_server"])

TASKS = '''
import http.client, json, os, signal
from pathlib import Path
from fastrl.envs import Env

def low(completion_ids, trainer_state):
    """While the file "fault" holds a rank, a step and a statement, that rank runs it at that step."""
    if Path("fault").exists():
        rank, step, statement = Path("fault").read_text().split(" ", 2)
        if (rank, int(step)) == (os.environ.get("RANK", "0"), trainer_state.global_step + 1):
            exec(statement)
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]

def prefer(prompt, a, b):
    return float(str(a) < str(b))

def agent(endpoint, problem):
    """Two turns of a conversation, with a side call between them."""
    _, _, host, path = endpoint.base_url.split("/", 3)
    connection, ids = http.client.HTTPConnection(host), []

    def ask(*messages):
        body = json.dumps({"messages": messages, "return_token_ids": True})
        key = {"Authorization": f"Bearer {endpoint.api_key}"}
        connection.request("POST", f"/{path}/chat/completions", body, key)
        (choice,) = json.load(connection.getresponse())["choices"]
        ids.extend(choice["token_ids"])
        return choice["message"]

    question = {"role": "user", "content": problem.prompt}
    first, aside = ask(question), ask({"role": "user", "content": str(problem.seed)})
    ask(question, first, aside | {"role": "user"})
    connection.close()
    return sum(token < 130 for token in ids) / len(ids)

class Talk(Env):
    inline = True

    def reset(self, seed=None):
        self.left = self.random.randint(1, 3)
        return f"{self.left} to go", {}

    def step(self, action):
        self.left -= 1
        ids = getattr(action, "token_ids", [0])  # a demonstration has none
        low = sum(token < 130 for token in ids) / len(ids)
        return f"{self.left} to go", low / 3, not self.left, False, {"metrics": {"low": low}}

    def demonstrate(self):
        return "on"
'''
SMALL = "--max-tokens 3 --prompts-per-step 3 --group-size 4 --eval-size 3 --learning-rate 0.003"
ONE_TURN = f"--data data.jsonl --reward tasks.py:low --algorithm grpo --kl-coef 0.1 --kl-target 0.01 {SMALL}"
BY_AGENT = f"--data data.jsonl --agent tasks.py:agent {SMALL}"
MANY_TURNS = f"--env tasks.py:Talk --algorithm ppo --kl-coef 0.1 --epochs 2 {SMALL}"


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Process:
    """Runs the functions that it is sent, in `folder`."""

    def __init__(self, folder):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, Path(folder).absolute()))
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        with patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):  # the first starts the server
            self._process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def send(self, function, *args):
        self._pipe.send((function, args))
        return self

    def result(self):
        """Or the signal that killed it."""
        assert self._pipe.poll(PATIENCE), "it hangs"
        try:
            value, trace = self._pipe.recv()
        except EOFError:
            self._process.join()
            return signal.Signals(-self._process.exitcode)
        assert not trace, trace
        return value


def _serve(pipe, folder):
    gc.freeze()  # or each collection would copy all of the server's pages
    os.chdir(folder)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((function(*args), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


def run(folder, function, *args):
    with Process(folder) as process:
        return process.send(function, *args).result()


def fastrl(line, folder="."):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def furnish(folder):
    """With what ONE_TURN, BY_AGENT and MANY_TURNS name. Prompts repeat, as they do in real data."""
    (folder / "tasks.py").write_text(TASKS)
    rows = ({"question": f"{'very ' * (i % 7)}odd?"} for i in range(28))
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def lines(path):
    text = path.read_text()
    assert text.endswith("\n") or not text
    return [json.loads(line) for line in text.splitlines()]


def connect(rank, file):
    """Makes this process one of two ranks, which meet through `file`."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)


def alike(metrics, tolerance):
    """For ==. How many of a prompt's tokens are shared depends on the packing."""
    close = {
        name: x if x is None else pytest.approx(x, tolerance, tolerance / 100) for name, x in metrics.items()
    }
    return close | {"trained_tokens": ANY}


def outcome(run):
    """All that a run produced, but for its timings."""
    return {
        "metrics": [{k: v for k, v in x.items() if "second" not in k} for x in lines(run / "metrics.jsonl")],
        "episodes": lines(run / "episodes.jsonl"),
        "summary": json.loads((run / "summary.json").read_text()) | {"seconds": 0, "out": ""},
        "weights": (run / "model/model.safetensors").read_bytes(),
        "adapter": {file.name: file.read_bytes() for file in run.glob("adapter/*.safetensors")},
        "leftovers": [path.name for path in run.rglob(".*")],
    }
