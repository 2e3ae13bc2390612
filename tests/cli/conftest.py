import json
import shlex
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import tiny

from fastrl.cli import main

# While the file "fault" holds a step and an expression, `toy` returns that expression at that step.
REWARDS = """
import signal
from pathlib import Path

def toy(completion_ids, trainer_state):
    if Path("fault").exists():
        step, expression = Path("fault").read_text().split(" ", 1)
        if trainer_state.global_step + 1 == int(step):
            return eval(expression)
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]
"""
SMALL = "--max-tokens 3 --prompts-per-step 4 --group-size 4 --eval-size 2 --steps 4 --learning-rate 0.01"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def failed_with(self, *causes):
        """On one line, with nothing else on stderr."""
        return self.status != 0 and self.err.count("\n") == 1 and all(cause in self.err for cause in causes)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def fastrl(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has data.jsonl and rewards.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())  # loading a reward adds to it
    Path("rewards.py").write_text(REWARDS)
    rows = ({"question": f"{i} + 1?", "answer": i + 1} for i in range(10))
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(line):
        capsys.readouterr()
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def train(fastrl, model):
    """Four small steps into run/, on 8 training prompts; later flags override."""

    def run(flags="", reward="rewards.py:toy"):
        return fastrl(f"train --model {model} --data data.jsonl --reward {reward} {SMALL} --out run {flags}")

    return run


@pytest.fixture
def read():
    """A JSON or JSONL file, refusing the NaN and Infinity that only Python accepts."""

    def strict(text):
        return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def run(name):
        text = Path(name).read_text()
        return [strict(line) for line in text.splitlines()] if name.endswith(".jsonl") else strict(text)

    return run


@pytest.fixture(autouse=True)
def _signals_as_in_a_terminal():
    """A background job inherits an ignored SIGINT, which training leaves alone."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)
