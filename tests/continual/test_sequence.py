import json
import signal
import weakref
from pathlib import Path

import pytest

from fastrl.cli import main
from fastrl.envs import make
from fastrl.methods.continual.sequence import TaskSequence
from fastrl.methods.continual.stages import make_stages
from fastrl.methods.continual.transfer import transfer
from fastrl.rewards import RewardError
from fastrl.train import EvalConfig, TrainConfig, evaluate, load_config, setup, train

SMALL = {"max_tokens": 3, "prompts_per_step": 4, "eval_size": 8, "steps": 3, "learning_rate": 0.01}
LOW, HIGH = ({"name": name, "data": "data.jsonl", "reward": f"toys.py:{name}"} for name in ("low", "high"))
TAUGHT = {"name": "taught", "data": "data.jsonl", "supervised": True}


def config(model, *tasks, **settings):
    return TrainConfig(model=model, tasks=tasks, **{**SMALL, "out": "run", **settings})


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_the_figures_of_worked_examples():
    two = transfer([[0.1, 0.2], [0.8, 0.3], [0.7, 0.9]])
    assert two == pytest.approx({"forgetting": 0.1, "backward_transfer": -0.1, "forward_transfer": 0.1})
    # The first task peaks a stage late, and the second was best before its own stage, which does not count.
    three = transfer([[0.1, 0.2, 0.3], [0.5, 0.9, 0.1], [0.7, 0.6, 0.2], [0.4, 0.8, 1.0]])
    assert three == pytest.approx({"forgetting": 0.05, "backward_transfer": 0.05, "forward_transfer": 0.3})
    assert set(transfer([[0.1], [0.5]]).values()) == {None}


def test_opposed_tasks_undo_each_other_and_each_stage_keeps_its_model(model, lines, capsys):
    summary = train(config(model, LOW, HIGH | {"steps": 12}, steps=6))
    start, first, second = summary["scores"]
    assert first[0] > start[0] + 0.1
    assert second[1] > first[1] + 0.1
    assert summary["forgetting"] == pytest.approx(first[0] - second[0])
    assert [(m["step"], m["stage"]) for m in lines("run/metrics.jsonl")] == [
        (step, 1 + (step > 6)) for step in range(1, 19)
    ]
    assert weights("run/stages/2") == weights("run/model") != weights("run/stages/1")
    assert json.loads(Path("run/summary.json").read_text())["scores"] == summary["scores"]
    assert ["after", "low", *(f"{x:.3f}" for x in first)] in map(
        str.split, capsys.readouterr().out.split("\n")
    )

    alone = {"data": "data.jsonl", "reward": "toys.py:low", "out": "alone", "steps": 6}
    assert train(config(model, **alone), quiet=True)["eval_after"] == first[0]
    assert weights("alone/model") == weights("run/stages/1")

    assert main(["updates", "run", "--json"]) == 0
    assert [*json.loads(capsys.readouterr().out)["updates"]] == ["1", "2"]


@pytest.mark.parametrize("fault", [0, 2])
def test_a_run_resumes_bit_for_bit_in_a_stage_with_a_critic_and_a_reference(model, lines, fault):
    tasks = (TAUGHT, HIGH | {"algorithm": "ppo", "kl_coef": 0.1, "kl_target": 1e-3, "kl_horizon": 10}, LOW)
    whole = train(config(model, *tasks, out="whole"), quiet=True)
    if fault:
        Path("fault").write_text(str(fault))
        with pytest.raises(RewardError):
            train(config(model, *tasks), quiet=True)
        with pytest.raises(ValueError, match=r"stages have \[3, 3, 3\] steps, not \[4, 4, 4\]"):
            train(config(model, *tasks, steps=4), resume=True, quiet=True)
    else:  # killed, with a checkpoint from the very end of a stage
        train(config(model, *tasks, save_every=6), quiet=True)
        Path("run/checkpoints/step-00000009.safetensors").unlink()
    assert main(["train", "--out", "run", "--resume"]) == 0
    assert weights("run/model") == weights("whole/model")
    assert lines("run/episodes.jsonl") == lines("whole/episodes.jsonl")
    assert json.loads(Path("run/summary.json").read_text())["scores"] == whole["scores"]


def test_a_resumed_run_checks_the_data_of_every_stage_and_ends_a_stage_that_was_being_validated(model):
    data = Path("data.jsonl").read_text()
    Path("later.jsonl").write_text(data)
    first = HIGH | {"target_score": -1, "target_every": 1, "validation_size": 4}
    settings = config(model, first, LOW | {"data": "later.jsonl", "steps": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskSequence, "_validate", lambda _: signal.raise_signal(signal.SIGTERM) or 1 / 0)
        with pytest.raises(SystemExit) as stop:
            train(settings, quiet=True)
    assert "after step 1 of 4. The weights so far" in stop.value.__notes__[0]
    Path("later.jsonl").write_text(data.replace("?", "!"))
    with pytest.raises(ValueError, match=r"the prompts in later\.jsonl have changed"):
        train(settings, resume=True, quiet=True)
    Path("later.jsonl").write_text(data)
    assert [stage["steps"] for stage in train(settings, resume=True, quiet=True)["stages"]] == [1, 1]


def test_a_stage_makes_way_for_the_next_and_a_stop_between_them_loses_nothing(model, monkeypatch):
    settings = config(model, LOW, LOW | {"lora_rank": 2}, steps=1)
    train(settings.but(out="whole"), quiet=True)
    models, load = [], setup.load_learner

    def loading(*args, **options):
        assert not any(earlier() for earlier in models)
        if len(models) == 1:
            models.append(lambda: None)
            raise KeyboardInterrupt
        learner = load(*args, **options)
        models.append(weakref.ref(learner.model))
        return learner

    with monkeypatch.context() as patch:
        patch.setattr(setup, "load_learner", loading)
        with pytest.raises(KeyboardInterrupt) as stop:
            train(settings, quiet=True)
    assert "after step 1 of 2. The weights so far" in stop.value.__notes__[0]
    train(settings, resume=True, quiet=True)
    assert weights("run/model") == weights("whole/model")


def test_a_later_stage_that_cannot_fit_is_refused_at_the_start(model, monkeypatch):
    monkeypatch.setattr("fastrl.limits.available_memory", lambda: 1 << 26)
    with pytest.raises(ValueError, match="task 2: this job needs"):
        train(config(model, LOW, LOW | {"lora_rank": 100_000}), quiet=True)


def test_a_supervised_stage_stops_at_its_target(model, lines):
    settings = {
        "learning_rate": 1e-3,
        "steps": 40,
        "target_score": 0.9,
        "target_every": 2,
        "validation_size": 4,
    }
    summary = train(config(model, TAUGHT | settings, LOW | {"steps": 1}), quiet=True)
    taught = summary["stages"][0]
    *checks, last = (m["validation"] for m in lines("run/metrics.jsonl") if "validation" in m)
    assert max(checks) < 0.9 <= last == taught["validation"]
    assert [m["step"] for m in lines("run/metrics.jsonl")] == [*range(1, taught["steps"] + 1), 41]
    assert taught["steps"] < 40
    again = evaluate(EvalConfig(model="run/stages/1", data="data.jsonl", max_tokens=3), quiet=True)
    assert again["accuracy"] > 0.9


@pytest.mark.parametrize("task", [LOW, {"env": "digits"}, {"env": "dataset", "data": "data.jsonl"}, {}])
def test_validation_problems_are_neither_trained_on_nor_held_out(model, task):
    (plain,), (stage,) = (make_stages(config(model, task, validation_size=size)) for size in (0, 5))
    assert stage.task.held_out == plain.task.held_out
    others = {p.prompt or p.seed for p in [*stage.task.problems, *stage.task.held_out]}
    assert len({p.prompt or p.seed for p in stage.validation} - others) == 5


def test_tasks_inherit_the_settings_above_them():
    tasks = ['{"env_args": {"rule": "peak"}, "max-tokens": 5}', "nim", "nim"]
    first, second, third = make_stages(TrainConfig(env="digits", env_args={"length": 3}, tasks=tasks))
    assert (first.config.env_args, first.config.max_tokens) == ({"length": 3, "rule": "peak"}, 5)
    assert (second.config.env_args, second.config.reward) == ({}, ())
    assert [first.name, second.name, third.name] == ["digits", "nim", "nim-3"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"step": 3}, "task 2: unknown setting 'step'"),
        ({"seed": 3}, "task 2: seed is the same for all tasks"),
        ({"name": 3}, "task 2: name must be"),
        ({"eval_size": 0}, "task 2: .* eval_size cannot be 0"),
        ({"target_score": 0.5}, "task 2: .* set validation_size"),
        ({"env": "digits", "env_args": {"rule": "x"}}, "task 2: .* rule must be one of"),
        (LOW | {"data": "bare.jsonl", "supervised": True}, "needs answers, and bare.jsonl"),
        ({"lora_rank": 2, "lora_targets": ["query"]}, "task 2: lora_targets: .* no layer 'query'"),
        ({"system_prompt": "x" * 300, **LOW}, "task 2: data.jsonl, line .* too long"),
    ],
)
def test_a_fault_in_a_later_task_is_found_before_any_training(model, task, message):
    Path("bare.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    with pytest.raises(ValueError, match=message):
        train(config(model, LOW, task), quiet=True)
    assert not Path("run").exists()


def test_the_recipe_warms_up_one_new_model_on_all_its_tasks(lines):
    small = {"sft_steps": 2, "sft_episodes": 3, "eval_size": 2, "validation_size": 2, "prompts_per_step": 2}
    summary = train(load_config("continual", steps=1, supervised=True, out="run", **small), quiet=True)
    assert [stage["name"] for stage in summary["stages"]] == ["sort", "reverse", "peak"]
    assert len({weights(f"run/{name}") for name in ("start", "stages/1", "stages/2", "stages/3")}) == 4


@pytest.mark.parametrize("seed", range(5))
def test_digits_pays_for_the_right_answer_alone(seed):
    env = make("digits", rule="peak", length=8)
    digits = env.reset(seed)[0].split()[1]
    answer = "".join(max(digits[: end + 1]) for end in range(8))
    assert [env.step(text).reward for text in (answer, f"It is {answer}.", answer + "0", "")] == [1, 1, 0, 0]
