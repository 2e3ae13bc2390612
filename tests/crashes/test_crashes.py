import os
import random
import sys
from signal import SIGKILL, SIGXFSZ

import forked
import pytest
import tiny
from crashes import victim

from fastrl.run import checkpoints

RUNS = {
    "one turn": f"train --model ../start {forked.ONE_TURN} --steps 5 --save-every 2",
    "many turns": f"train --model scratch:1x32 --sft-steps 2 --sft-episodes 4 {forked.MANY_TURNS} --steps 3 "
    "--save-every 1 --eval-every 2 --lora-rank 2",
}
WRITES = [("log", "append"), ("checkpoint", "save_file"), ("model", "save")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("crashes")
    tiny.save(home / "start", num_hidden_layers=1)
    return home


class Run:
    """A command, with its moments and what it leaves when nothing goes wrong."""

    def __init__(self, home, name, survivor):
        self.home, self.survivor, self.line = home, survivor, f"{RUNS[name]} --out run --resume"
        folder = self.new_folder()
        self.moments = forked.run(folder, victim.moments, self.line)
        self.outcome = forked.outcome(folder / "run")

    def new_folder(self):
        folder = self.home / str(len(os.listdir(self.home)))
        folder.mkdir()
        return forked.furnish(folder)

    def numbers(self, phase, what=None):
        return [
            i for i, moment in enumerate(self.moments) if moment[0] == phase and what in (None, moment[1])
        ]

    def resume(self, folder):
        result = self.survivor.send(forked.fastrl, self.line, folder).result()
        assert (result.status, result.err, "damaged" in result.out) == (0, "", False)
        assert forked.outcome(folder / "run") == self.outcome
        return result.out


@pytest.fixture(scope="module")
def runs(home):
    with forked.Process(home) as survivor:
        yield {name: Run(home, name, survivor) for name in RUNS}


@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_resumes_to_the_same_weights_and_logs(runs, name):
    """One random moment in each phase and three inside a write: 21 in all. FASTRL_KILL_ALWAYS=1 tries all."""
    run, draw = runs[name], random.Random(name)
    phases = sorted({phase for phase, _ in run.moments})
    assert {*victim.PHASES.values()} - {*phases} <= {"warm-up"}
    assert all(line["grad_norm"] > 0 for line in run.outcome["metrics"])
    strikes = [(draw.choice(run.numbers(phase)), SIGKILL) for phase in phases]
    strikes += [(draw.choice(run.numbers(*write)), SIGXFSZ) for write in WRITES]
    if os.environ.get("FASTRL_KILL_ALWAYS"):
        strikes += [(number, SIGKILL) for number in range(len(run.moments))]
    went_on = 0
    for number, fate in strikes:
        print("killed at", number, run.moments[number])
        folder = run.new_folder()
        assert forked.run(folder, victim.struck, run.line, number, fate) == fate
        went_on += "resuming after step" in run.resume(folder)
    assert went_on >= 3


@pytest.mark.parametrize(
    ("write", "file", "kept"),
    [
        (WRITES[0], "episodes.jsonl", 4),
        (WRITES[1], "checkpoints/step-00000005.safetensors", 4),
        (WRITES[2], "model", 5),
    ],
)
def test_a_full_disk_leaves_the_last_checkpoint(runs, write, file, kept):
    run = runs["one turn"]
    folder, number = run.new_folder(), run.numbers(*write)[-2 if write[0] == "log" else -1]
    result = forked.run(folder, victim.struck, run.line, number, None)
    note, error = result.err.splitlines()
    assert (result.status, error.startswith(f"fastrl: error: cannot write run/{file}: ")) == (1, True)
    assert f"The last checkpoint is run/{checkpoints.name_at(kept)}. To go on: " in note
    logged = [forked.lines(folder / "run" / log)[-1]["step"] for log in ("metrics.jsonl", "episodes.jsonl")]
    assert (logged[0], [*(folder / "run").rglob(".*")]) == (logged[1], [])
    assert f"resuming after step {kept}" in run.resume(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_500_steps(home, tmp_path):
    """With an environment, a reward function, a critic, a reference model, evaluations and checkpoints."""
    line = f"train --model {home / 'start'} {forked.MANY_TURNS} --reward tasks.py:low --epochs 1 --steps 500"
    line += " --prompts-per-step 1 --group-size 2 --max-tokens 1 --save-every 100 --eval-every 100 --out run"
    early, late = forked.run(forked.furnish(tmp_path), victim.memory, line, (101, 499))
    print(early, late)
    assert late[0] - early[0] < 400  # one object a step
    assert late[1] - early[1] < 4 << 20  # the gradients of every seventh step
