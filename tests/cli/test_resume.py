import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fastrl import Learner
from fastrl.run import checkpoints
from fastrl.train import TrainConfig
from fastrl.train import train as run_training
from fastrl.train.policy_update import PolicyUpdate
from fastrl.train.rollouts import HeldOutRewards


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
    step, handler = Learner.step, signal.getsignal(number)
    with monkeypatch.context() as patch:

        def interrupted(self, rate):
            patch.undo()
            norm = step(self, rate)
            signal.raise_signal(number)
            return norm

        patch.setattr(Learner, "step", interrupted)
        result = train("--epochs 2")
    assert (result.status, "Stopped after step 1 of 4" in result.err) == (status, True)
    assert signal.getsignal(number) == handler
    train("--epochs 2 --resume")
    assert outcome("run") == outcome("whole")


def test_a_signal_waits_for_neither_a_backward_pass_nor_an_evaluation(train, outcome, monkeypatch):
    def terminated(owner, name, call, flags):
        calls, original = itertools.count(1), getattr(owner, name)

        def signalling(*args, **options):
            if next(calls) == call:
                signal.raise_signal(signal.SIGTERM)
                pytest.fail("the signal waits")
            return original(*args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, signalling)
            return train(flags)

    train("--out whole")
    assert "after step 1 of 4. The weights" in terminated(PolicyUpdate, "update", 2, "").err
    in_evaluation = terminated(HeldOutRewards, "play", 1, "--resume --eval-every 2")
    assert (in_evaluation.status, "after step 2 of 4. The weights" in in_evaluation.err) == (143, True)
    train("--resume --eval-every 0")
    assert outcome("run") == outcome("whole")


def test_a_signal_does_not_wait_for_a_callback(train, model):
    def evaluation_of_my_own(metrics):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the signal waits")

    config = TrainConfig(model=str(model), max_tokens=1, prompts_per_step=1, eval_size=0, out="run")
    with pytest.raises(SystemExit, match="143"):
        run_training(config, callbacks=[evaluation_of_my_own], quiet=True)
    assert [checkpoints.step_of(path) for path in checkpoints.saved(Path("run"))] == [1]


def test_sigterm_is_not_lost_to_a_bare_except_and_its_repeats_spare_the_saving(train, monkeypatch):
    Path("fault").write_text("2 exec('try: signal.raise_signal(15)\\nexcept: pass') or [0, 1] * 8")
    write = checkpoints.save_file
    monkeypatch.setattr(checkpoints, "save_file", lambda *a: (signal.raise_signal(signal.SIGTERM), write(*a)))
    result = train()
    assert (result.status, "after step 1 of 4. The weights so far" in result.err) == (143, True)


def test_sigterm_inside_an_environment_is_not_taken_for_its_fault(fastrl, model):
    Path("dying.py").write_text(
        "import itertools, signal\nfrom fastrl.envs import Env\ncalls = itertools.count()\n"
        "class Dying(Env):\n    inline = True\n    def reset(self, seed=None): return 'go', {}\n"
        "    def step(self, action):\n"
        "        return '', 1.0, next(calls) != 5 or signal.raise_signal(signal.SIGTERM), False, {}\n"
    )
    small = "--prompts-per-step 2 --group-size 2 --max-tokens 1 --eval-size 0 --steps 3"
    result = fastrl(f"train --model {model} --env dying.py:Dying {small} --out run")
    assert (result.status, result.err.startswith("Stopped after step 1 of 3. The weights")) == (143, True)


def test_a_second_signal_does_not_wait(train, monkeypatch):
    train("--steps 1 --save-every 1")
    monkeypatch.setattr(Learner, "step", lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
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
    step = Learner.step

    def diverge(self, rate):
        metrics = step(self, rate)
        self.model.model.norm.weight.data.fill_(torch.nan)
        return metrics

    monkeypatch.setattr(Learner, "step", diverge)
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
    held_out = {f"{i} + 1?" for i in range(10)} - {episode["prompt"] for episode in before[1]}
    Path("data.jsonl").write_text(data.replace(min(held_out), "other"))
    assert train("--resume").failed_with("prompts in data.jsonl have changed")
    Path("data.jsonl").write_text(data)
    for path in checkpoints.saved(Path("run")):
        path.write_bytes(b"cut short")
    assert train("--resume").failed_with("step-00000002.safetensors is damaged", "move the checkpoints away")
    assert outcome("run") == before


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: flip(data, len(data) // 2),
        lambda data: flip(data, -1),
        lambda data: data.replace(rb"problems_used\": 12", rb"problems_used\": 13"),
        lambda data: data.replace(b'"step/', b'"stop/', 1),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(train, outcome, damage):
    train("--out whole")
    train("--steps 3 --save-every 1")
    newest = checkpoints.saved(Path("run"))[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    said = train("--resume").out
    assert all(text in said for text in (f"{newest} is damaged", "resuming after step 2"))
    assert outcome("run") == outcome("whole")
    assert [checkpoints.step_of(path) for path in checkpoints.saved(Path("run"))] == [3, 4]
    assert Path(f"{newest}.damaged").exists()


def test_a_checkpoint_of_a_later_format_is_not_taken_for_damaged(train, monkeypatch):
    train("--steps 1 --save-every 1")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 2)
        patch.setattr(checkpoints, "_verified", lambda path, text, _: json.loads(text))
        train("--steps 2 --resume")
    assert train("--resume").failed_with("step-00000002", "needs a newer fastrl")


@pytest.mark.parametrize(("lost", "said"), [("s*.json", "after step 4"), ("[sf]*.*", "starting again")])
def test_a_kill_in_the_last_evaluation_costs_only_that(train, outcome, lost, said):
    train()
    whole = outcome("run")
    for path in Path("run").glob(lost):  # the summary, and the final state that release 0.2.0 did not write
        path.unlink()
    assert said in train("--resume").out
    assert outcome("run") == whole


def test_a_model_that_was_being_replaced_is_put_back(train, outcome):
    train()
    whole = outcome("run")
    Path("run/model").rename("run/.model.old")
    Path("run/.model.draft/model").mkdir(parents=True)
    assert train("--resume").status == 0
    assert (outcome("run"), [*Path("run").glob(".*")]) == (whole, [])


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "config.toml", ".notes.draft", "model/weights"])
def test_a_folder_that_is_not_a_run_is_left_alone(train, name, flags):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("seed = 1")
    assert train(flags).failed_with("is not empty")
    assert {path: path.read_text() for path in Path("run").rglob("*") if path.is_file()} == {
        Path("run", name): "seed = 1"
    }


@pytest.mark.filterwarnings("default:fastrl")
def test_a_gradient_that_is_not_finite_skips_its_step(train, read, outcome):
    Path("fault").write_text("2 [1] * 16")  # no update either
    train("--epochs 2 --out idle")
    Path("fault").write_text("2 [3e38, -3e38] * 8")
    result = train("--epochs 2")
    assert (result.status, result.err.count("this update is skipped")) == (0, 1)
    assert [line.get("skipped_updates") for line in read("run/metrics.jsonl")] == [None, 1, None, None]
    assert outcome("run")[-1] == outcome("idle")[-1]


@pytest.mark.filterwarnings("ignore:fastrl")
def test_ten_skips_in_a_row_stop_the_run(train, read):
    Path("huge.py").write_text(
        "def huge(trainer_state): return [1, 0] * 8 if trainer_state.global_step == 5 else [3e38, -3e38] * 8"
    )
    result = train("--steps 20 --eval-size 0", reward="huge.py:huge")
    assert (result.status, len(read("run/metrics.jsonl"))) == (1, 15)
    assert all(text in result.err for text in ("10 gradients in a row", "weights so far are in run/model"))


@pytest.mark.filterwarnings("default:fastrl")
@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_the_other_learners_skip_too(fastrl, model, read, monkeypatch, command):
    row = '{"prompt": "%d", "completion": "a", "chosen": "a", "rejected": "b"}\n'
    Path("pairs.jsonl").write_text("".join(row % i for i in range(10)))
    step = Learner.step

    def spoilt(self, rate):
        if (self.updates, self.skipped) == (1, 0):
            [*self.model.parameters()][-1].grad.fill_(torch.nan)
        return step(self, rate)

    monkeypatch.setattr(Learner, "step", spoilt)
    result = fastrl(f"{command} --model {model} --data pairs.jsonl --steps 3 --out run")
    assert (result.status, "this update is skipped" in result.err) == (0, True)
    assert [line.get("skipped_updates") for line in read("run/metrics.jsonl")] == [None, 1, None]
    assert all(weight.isfinite().all() for weight in load_file("run/model/model.safetensors").values())


def test_half_an_update_is_not_saved(train, outcome, monkeypatch):
    train("--epochs 2 --out whole")
    train("--epochs 2 --steps 1 --save-every 1")
    step = Learner.step

    def failing(self, rate):
        if self.updates == 3:  # the second epoch of step 3
            raise MemoryError
        return step(self, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", failing)
        assert "half done" in train("--epochs 2 --resume").err
    assert "resuming after step 2" in train("--epochs 2 --resume").out
    assert outcome("run") == outcome("whole")


def test_a_run_of_the_first_release_goes_on_as_it_would_have_there(fastrl, read):
    """Version 0.1.0 made run/, and after-4-steps.safetensors by the same command with --steps 4."""
    shutil.copytree(Path(__file__).parents[1] / "crashes/first_release", ".", dirs_exist_ok=True)
    logged = Path("run/episodes.jsonl").read_text()
    result = fastrl("train --out run --resume --steps 4")
    assert (result.status, result.err, "resuming after step 2" in result.out) == (0, "", True)
    assert Path("run/episodes.jsonl").read_text().startswith(logged)
    assert [line["step"] for line in read("run/metrics.jsonl")] == [1, 2, 3, 4]
    weights, expected = load_file("run/model/model.safetensors"), load_file("after-4-steps.safetensors")
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)  # a step moves them by 1e-2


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
