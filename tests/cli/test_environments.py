import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file

from fastrl.envs import make
from fastrl.train import EvalConfig, TrainConfig, evaluate, load_config
from fastrl.train import train as run_training
from fastrl.train.parts import Minimize
from fastrl.train.tasks import env_factory

ENVS = """
from fastrl.envs import Env

class Low(Env):
    def __init__(self, fails="False"):
        self.fails = fails

    def reset(self, seed=None):
        self.seed, self.turn = seed, 0
        return "go", {}

    def step(self, action):
        self.turn += 1
        if eval(str(self.fails), vars(self).copy()):
            raise KeyError("boom")
        low = sum(token < 130 for token in action.token_ids) / len(action.token_ids)
        return "more", low / 2, self.turn == 2, False, {"metrics": {"low": low}}

def messages(prompts, completions):
    return [float(len(p) + len(c)) for p, c in zip(prompts, completions)]
"""
SMALL = "--max-tokens 2 --prompts-per-step 4 --group-size 4 --eval-size 8 --steps 3 --learning-rate 0.02"


@pytest.fixture
def play(fastrl, model):
    Path("envs.py").write_text(ENVS)
    return lambda flags="": fastrl(f"train --model {model} --env envs.py:Low {SMALL} --out run {flags}")


@pytest.mark.parametrize("algorithm", ["rebn", "ppo", "turn_ppo", "grpo"])
def test_a_users_environment_is_learnt(play, read, algorithm):
    Path("envs.py").write_text(ENVS.replace("(Env):", "(Env):\n    inline = True"))  # which is quicker
    assert play(f"--algorithm {algorithm} --steps 12 --eval-samples 4 --eval-every 6").status == 0
    summary, metrics = read("run/summary.json"), read("run/metrics.jsonl")
    assert summary["eval_after"] > summary["eval_before"] + 0.25
    assert [line["step"] for line in metrics if "eval" in line] == [6, 12]
    assert metrics[-1]["eval"] == summary["eval_after"]
    assert (metrics[0]["turns"], metrics[0]["lost_episodes"]) == (2, 0)
    assert 0 < metrics[0]["env/low"] < 1
    assert metrics[0]["sampler_gap"] < 1e-4


def test_a_critic_and_an_adapted_kl_resume_bit_for_bit(play, read):
    flags = "--algorithm ppo --kl-coef 0.1 --kl-target 0.01 --kl-horizon 16 --save-every 2"
    play(f"{flags} --steps 4")
    shutil.move("run", "whole")
    play(f"{flags} --steps 2")
    assert "resuming after step 2" in play(f"{flags} --steps 4 --resume").out
    whole, resumed = (load_file(f"{run}/checkpoints/step-00000004.safetensors") for run in ("whole", "run"))
    assert whole["weight/fastrl_head.weight"].any()
    assert all(whole[name].equal(resumed[name]) for name in whole)


def test_lost_episodes_are_counted_and_the_run_goes_on(play, read):
    result = play("--env-args 'fails=seed % 2 == 1'")
    assert result.status == 0
    assert result.err.count("an episode was lost to KeyError: 'boom'") == 1
    assert "envs.py, line" in result.err
    lost = [episode for episode in read("run/episodes.jsonl") if "error" in episode]
    assert lost
    assert all(episode["reward"] is None for episode in lost)
    assert sum(line["lost_episodes"] for line in read("run/metrics.jsonl")) == len(lost)
    assert read("run/summary.json")["after"]["lost_episodes"] == 4


@pytest.mark.parametrize("flags", ["", "--eval-size 0"])
def test_an_environment_that_always_fails_stops_the_run(play, flags):
    result = play(f"--env-args fails=true {flags}")
    assert result.status == 1
    assert "the environment failed in every episode" in result.err


def test_training_never_meets_a_held_out_seed(play, read):
    play()
    seeds = [int(episode["source"].removeprefix("seed ")) for episode in read("run/episodes.jsonl")]
    assert len({*seeds}) == 12
    assert min(seeds) >= 1 << 20


def test_a_reward_function_sees_the_whole_conversation(play, read):
    assert play("--reward envs.py:messages --steps 1").status == 0
    episode = read("run/episodes.jsonl")[0]
    assert episode["rewards"] == {"messages": 5}
    assert episode["turns"][0]["reward"] <= 0.5 < 5 <= episode["turns"][1]["reward"]


def test_rows_of_a_file_reach_the_environment(play, read):
    assert play("--env dataset --data data.jsonl --eval-size 2 --steps 2").status == 0
    episodes = read("run/episodes.jsonl")
    assert all(e["prompt"][0]["content"].startswith(f"{e['answer'] - 1} + 1?") for e in episodes)
    assert len({episode["source"] for episode in episodes}) == 8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env guess-numbr", "did you mean 'guess-number'"),
        ("--env-args colour=red", "has no option 'colour'"),
        ("--env-args fails", "expected name=value"),
        ("--data data.jsonl", "takes no `problem`"),
        ("--gamma 0.9", "dr_grpo has no discount"),
        ("--kl-target 1", "kl_coef"),
        ("--model scratch:2x64", "needs sft_steps"),
        ("--model scratch:2x50 --sft-steps 1", "multiple of 32"),
        ("--sft-steps 1", "has no demonstrate()"),
        ("--tools calculater", "calculater"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(play, flags, cause):
    assert play(flags).failed_with(cause)
    assert not Path("run").exists()


def test_a_scratch_model_learns_from_the_scripted_player(fastrl, read):
    env = "--env guess-number --env-args high=3 max_turns=2 near_miss=false --max-tokens 6"
    warm_up = "--sft-steps 60 --sft-episodes 8 --sft-learning-rate 0.01"
    assert fastrl(f"train {env} --model scratch:1x32 {warm_up} --steps 0 --out run").status == 0
    assert read("run/summary.json")["eval_before"] == 1
    assert json.loads(fastrl(f"eval {env} --model run/start --json").out)["turns_per_win"] < 2
    assert load_config("run/config.toml", env_args=["high=5"]).env_args == {
        "high": 5,
        "max_turns": 2,
        "near_miss": False,
    }
    assert load_config("run/config.toml", env="nim").env_args == {}


def test_an_environment_given_in_python(fastrl, model):
    def nim():
        return make("nim")

    small = {"model": model, "max_tokens": 2}
    config = TrainConfig(steps=1, eval_size=4, out="run", save_every=1, **small)
    summary = run_training(config, env=nim, quiet=True)
    assert summary["before"] == evaluate(EvalConfig(limit=4, **small), env=nim, quiet=True)
    assert fastrl("train --out run --resume").failed_with("nim (from Python) must be passed as env=")


FLAKY = """
from fastrl.envs import Tools, make

class Flaky:
    def __init__(self, every=4):
        self.every = every

    def reset(self, seed):
        self.seed = seed
        return "go", {}

    def step(self, action):
        return "", 1, True, False, {}

    def demonstrate(self):
        return "ok" if self.seed % self.every else [][0]

    def close(self):
        raise OSError("cannot close")

class Wordy(Flaky):
    def step(self, action):
        return "x" * 150, 1, False, False, {}

    def demonstrate(self):
        return "ok"

def searching():
    return make("nim").append_transform(Tools("search:flaky.py.txt"))

def penalty(completions):
    return [-0.1] * len(completions)
"""


@pytest.fixture
def flaky(play):
    Path("flaky.py").write_text(FLAKY)
    return lambda flags: play(f"--env flaky.py:Flaky --steps 1 {flags}")


def test_a_warm_up_outlives_some_crashes_but_not_all(flaky):
    result = flaky("--sft-steps 1 --sft-episodes 16")
    assert result.status == 0
    assert "a demonstration was lost to IndexError" in result.err
    broken = flaky("--sft-steps 1 --env-args every=1 --out other")
    assert broken.failed_with("demonstrations in a row", "IndexError", "flaky.py")


@pytest.mark.parametrize("flags", ["--model scratch:1x32", "--lora-rank 2"])
def test_a_stopped_warm_up_goes_on_where_it_was(flaky, fastrl, monkeypatch, flags):
    flags += " --env flaky.py:Wordy --max-turns 1 --sft-steps 4 --sft-episodes 2"
    assert flaky(f"{flags} --out whole").status == 0
    with monkeypatch.context() as patch:
        updates = iter([Minimize.update] * 2 + [lambda *_: signal.raise_signal(signal.SIGTERM)])
        patch.setattr(Minimize, "update", lambda *args: next(updates)(*args))
        stopped = flaky(f"{flags} --out run")
    assert stopped.status == 143
    assert all(text in stopped.err for text in ("after step 2 of 4", "fastrl train --out run --resume"))
    resumed = fastrl("train --out run --resume")
    assert [f"warm-up {step}/4" in resumed.out for step in (2, 3)] == [False, True]
    ours, whole = (Path(run, "start/model.safetensors").read_bytes() for run in ("run", "whole"))
    assert (ours == whole, Path("run/warm-up").exists()) == (True, False)


def test_a_warm_up_stays_within_the_models_context(flaky):
    model = tiny.save(Path("gpt2"), "gpt2")  # it has no position past its last
    flags = f"--model {model} --env flaky.py:Wordy --max-turns 4 --sft-steps 1 --sft-episodes 2"
    assert flaky(flags).status == 0


def test_an_added_reward_does_not_hide_the_environments_own(flaky, read):
    assert flaky("--reward flaky.py:penalty").status == 0
    assert read("run/summary.json")["eval_before"] == 1


def test_a_tool_that_the_environment_has_can_be_named_again(flaky):
    Path("flaky.py.txt").write_text("Oslo lies on a fjord.")
    config = EvalConfig(env="flaky.py:searching", tools=["search:flaky.py.txt"])
    env = env_factory(config)()
    env.reset(0)
    assert [schema["function"]["name"] for schema in env.tools] == ["search"]
