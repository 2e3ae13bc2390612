import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fastrl.train import checkpoints
from fastrl.train.learner import Learner


@pytest.fixture
def outcome(read):
    """All that a run produced, but for its timings."""

    def run(folder):
        metrics = [
            {k: v for k, v in line.items() if "second" not in k} for line in read(f"{folder}/metrics.jsonl")
        ]
        summary = read(f"{folder}/summary.json") | {"seconds": 0, "out": ""}
        weights = Path(folder, "model/model.safetensors").read_bytes()
        return metrics, read(f"{folder}/episodes.jsonl"), summary, weights

    return run


@pytest.mark.parametrize(
    ("stop", "flags"), [(1, ""), (2, ""), (3, ""), (2, "--algorithm dapo --kl-coef 0.1 --epochs 2")]
)
def test_resuming_within_or_at_the_end_of_a_pass_gives_the_same_run(train, fastrl, outcome, stop, flags):
    train(f"{flags} --out whole")
    train(f"{flags} --steps {stop} --save-every 1")
    assert f"resuming after step {stop}" in fastrl("train --out run --resume --steps 4").out
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("lost", [1, 2])
def test_steps_logged_after_the_last_checkpoint_are_not_doubled(train, outcome, lost):
    train("--resume --save-every 2")
    whole = outcome("run")
    for path in checkpoints.saved(Path("run"))[-lost:]:  # as a kill leaves it
        path.unlink()
    Path("run/model").rename("elsewhere")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 5, "rew')
    assert train("--resume --save-every 2").status == 0
    assert outcome("run") == whole


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("1 / 0", 1, "toy raised ZeroDivisionError"),
        ("[float('nan')] * 16", 1, "toy returned nan"),
        ("[3e38, -3e38] * 8", 1, "not applied"),
        ("signal.raise_signal(signal.SIGINT)", 130, "interrupted"),
    ],
)
def test_a_run_that_fails_keeps_its_weights_and_goes_on(train, fastrl, outcome, fault, status, cause):
    train("--out whole")
    train("--out two --steps 2")
    Path("fault").write_text(f"3 {fault}")
    result = train()
    note, error = result.err.splitlines()
    assert (result.status, cause in error) == (status, True)
    assert note.startswith("Stopped after step 2 of 4. The weights so far are in run/model.")
    assert Path("run/model/model.safetensors").read_bytes() == outcome("two")[-1]

    Path("fault").unlink()
    assert fastrl(note.partition("To go on: fastrl ")[2]).status == 0
    assert outcome("run") == outcome("whole")
    assert checkpoints.saved(Path("run"))[-1].stem == "step-00000004"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_during_an_update_waits_for_it(train, outcome, monkeypatch, number, status):
    train("--epochs 2 --out whole")
    step, handler = Learner._step, signal.getsignal(number)
    with monkeypatch.context() as patch:

        def interrupted(self):
            patch.undo()
            norm = step(self)
            signal.raise_signal(number)
            return norm

        patch.setattr(Learner, "_step", interrupted)
        result = train("--epochs 2")
    assert (result.status, "Stopped after step 1 of 4" in result.err) == (status, True)
    assert signal.getsignal(number) == handler
    train("--epochs 2 --resume")
    assert outcome("run") == outcome("whole")


def test_a_second_signal_does_not_wait(train, monkeypatch):
    train("--steps 1 --save-every 1")
    monkeypatch.setattr(Learner, "_step", lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert "Stopped after step 1 of 4" in train("--resume").err


def test_a_failure_in_the_last_evaluation_loses_nothing(train, outcome):
    train("--out whole")
    Path("fault").write_text("4 Path('fault').write_text('1 1 / 0') and [0] * 16")
    assert "Stopped after step 4 of 4" in train().err
    Path("fault").unlink()
    result = train("--resume")
    assert (result.status, "step 4/4" in result.out, outcome("run")[2]["steps"]) == (0, False, 4)


@pytest.mark.parametrize("save_every", [0, 1])
def test_diverged_weights_do_not_replace_sound_ones(train, outcome, monkeypatch, save_every):
    train("--steps 1 --save-every 1")
    sound = outcome("run")[-1]
    monkeypatch.setattr(Learner, "_step", lambda self: self.parameters[-1].data.fill_(torch.nan).sum().item())
    result = train(f"--resume --save-every {save_every}")
    assert all(text in result.err for text in ("diverged", "step-00000001", "NaN"))
    assert [int(path.stem[-1]) for path in checkpoints.saved(Path("run"))] == [1, 2][: 1 + save_every]
    assert Path("run/model/model.safetensors").read_bytes() == sound
    assert not Path("run/summary.json").exists()


def test_a_full_disk_does_not_hide_the_first_error(train, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints, "save_file", full)
    Path("fault").write_text("2 1 / 0")
    note, error = train().err.splitlines()
    assert "No space left" in note
    assert "ZeroDivisionError" in error


def test_what_cannot_be_resumed_is_refused(train, fastrl, outcome):
    train("--steps 2 --save-every 1")
    before, data = outcome("run"), Path("data.jsonl").read_text()
    assert fastrl("train --resume").failed_with("needs --out")
    assert train("--resume --steps 1").failed_with("it is at 2")
    Path("data.jsonl").write_text(data.replace("?", "!"))
    assert train("--resume").failed_with("prompts in data.jsonl have changed")
    Path("data.jsonl").write_text(data)
    Path("run/checkpoints/step-00000002.safetensors").write_bytes(b"cut short")
    assert train("--resume").failed_with("step-00000002", "the one before")
    assert outcome("run") == before


FORMAT_1_CONFIG = """format_version = 1
model = "start"
data = "data.jsonl"
reward = ["rewards.py:toy"]
chat_template = true
max_tokens = 3
stop = []
top_k = 0
top_p = 1.0
seed = 0
device = "auto"
dtype = "auto"
steps = 2
algorithm = "dr_grpo"
prompts_per_step = 4
group_size = 4
temperature = 1.0
learning_rate = 0.0
weight_decay = 0.0
max_grad_norm = 1.0
epochs = 1
kl_coef = 0.0
importance_cap = 2.0
eval_size = 2
eval_samples = 1
save_every = 1
"""
FORMAT_1_STATE = """{"format_version": 1, "steps_done": 1, "problems_used": 4, "policy_version": 1,
"log_sizes": {"metrics.jsonl": 12, "episodes.jsonl": 0}, "prompts": 169583092,
"baseline": {"result": {"score": 0.25}, "rewards": [0.5, 0.0]}}"""


def test_a_format_1_run_folder_resumes(fastrl, model, read):
    Path("start").symlink_to(model)
    Path("old/checkpoints").mkdir(parents=True)
    Path("old/config.toml").write_text(FORMAT_1_CONFIG)
    Path("old/metrics.jsonl").write_text('{"step": 1}\n')
    weights = {name: weight / 2 for name, weight in load_file(model / "model.safetensors").items()}
    tensors = {}
    for name, weight in weights.items():
        tensors |= {f"weight/{name}": weight, f"step/{name}": torch.tensor(1.0)}
        tensors |= {
            f"exp_avg/{name}": torch.zeros_like(weight),
            f"exp_avg_sq/{name}": torch.ones_like(weight),
        }
    save_file(tensors, "old/checkpoints/step-00000001.safetensors", {"fastrl": FORMAT_1_STATE})

    assert fastrl("train --out old --resume").err == ""
    assert [line["step"] for line in read("old/metrics.jsonl")] == [1, 2]
    assert read("old/summary.json")["eval_before"] == 0.25
    torch.testing.assert_close(
        dict(AutoModelForCausalLM.from_pretrained("old/model").named_parameters()), weights
    )
