"""The drop-ins beside the oldest release of TRL that they are tested with, and beside unknown ones."""

import functools
import os
import random
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from integrations.conftest import APART

trl = pytest.importorskip("trl", reason="trl is not installed: run tests/peers.sh")

from accelerate import PartialState  # noqa: E402

from fastrl.integrations import trl as ours  # noqa: E402
from fastrl.integrations._peers import TESTED  # noqa: E402
from fastrl.integrations.trl import _agreement, _trainers  # noqa: E402, F401 - importing draws random numbers

pytestmark = pytest.mark.filterwarnings("error:fastrl")


@pytest.fixture
def next_release(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "1.20.1" if name == "trl" else version(name))
    monkeypatch.setattr(ours, "_trainer", functools.cache(ours._trainer.__wrapped__))


@pytest.mark.parametrize("name", ["GRPOTrainer", "DPOTrainer"])
def test_a_release_that_agrees_is_accepted_and_the_check_leaves_no_trace(
    next_release, monkeypatch, capsys, name
):
    def state():
        return (
            random.getstate(),
            torch.get_rng_state().tolist(),
            dict(os.environ),
            {**PartialState._shared_state},
        )

    for key, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(key, value)
    before = state()
    assert getattr(ours, name).__module__.startswith("fastrl.")
    assert state() == before
    assert capsys.readouterr() == ("", "")


def doubled_logprobs(method):
    return lambda *args, **kwargs: (2 * (results := method(*args, **kwargs))[0], *results[1:])


def another_call_of_generate(_):
    return lambda self, prompts, *_: (self.model.generate(torch.tensor(prompts[:1])).tolist(), None, None)


@pytest.mark.parametrize(
    ("method", "change", "cause"),
    [
        ("_get_per_token_logps_and_entropies", doubled_logprobs, "the updates differ"),
        ("_generate_single_turn", another_call_of_generate, "TypeError"),
    ],
)
def test_a_release_that_differs_gets_its_own_trainer(next_release, monkeypatch, method, change, cause):
    monkeypatch.setattr(trl.GRPOTrainer, method, change(getattr(trl.GRPOTrainer, method)))
    with pytest.warns(RuntimeWarning, match=rf"GRPOTrainer is left to trl 1\.20\.1.*{cause}"):
        assert ours.GRPOTrainer is trl.GRPOTrainer


OLDEST = """
import trl
from fastrl.integrations import trl as ours
from fastrl.integrations.trl import _agreement, _online

print(trl.__version__)
_online.left_to_trl = lambda trainer, part, reason: "patched" in str(reason) or 1 / 0
for name in ("GRPOTrainer", "RLOOTrainer", "DPOTrainer"):
    _agreement.compare(getattr(ours, name))
"""


def test_both_ends_of_the_range():
    if not (APART / "oldest-trl").is_dir():
        pytest.skip("the oldest release is not installed: run tests/peers.sh")
    path = os.pathsep.join([str(APART / "oldest-trl"), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", OLDEST], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert (done.stdout.strip(), trl.__version__) == TESTED["trl"]
