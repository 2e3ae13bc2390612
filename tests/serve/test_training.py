"""`fastrl train --agent` and `fastrl eval --agent`."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import forked
import pytest
import tiny

from fastrl.train import EvalConfig, TrainConfig, evaluate, train

EXAMPLE = Path(__file__).parents[2] / "examples/openai_agent.py"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = forked.furnish(tmp_path_factory.mktemp("agents"))
    tiny.save(home / "start", max_position_embeddings=1024)
    return home


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_an_agent_is_learnt_resumed_and_evaluated():
    line = (
        f"train --model start {forked.BY_AGENT} --lr 0.02 --eval-samples 2 --steps 6 --save-every 4 --out run"
    )
    assert forked.fastrl(line).status == 0
    whole = forked.outcome(Path("run"))
    assert whole["summary"]["eval_after"] > whole["summary"]["eval_before"] + 0.2
    assert {(step["turns"], step["lost_episodes"]) for step in whole["metrics"]} == {(3, 0)}
    assert whole["metrics"][0]["sampler_gap"] < 1e-4

    figures = json.loads(forked.fastrl("eval --run run --json").out)
    assert [figures[when]["score"] for when in ("before", "after")] == pytest.approx(
        [whole["summary"][f"eval_{when}"] for when in ("before", "after")]
    )

    shutil.rmtree("run")
    assert forked.fastrl(f"{line} --steps 4").status == 0
    assert "resuming after step 4" in forked.fastrl(f"{line} --resume").out
    resumed = forked.outcome(Path("run"))
    assert (resumed["episodes"], resumed["weights"]) == (whole["episodes"], whole["weights"])


def test_an_agent_from_python_gets_the_system_prompt_and_reward_functions_add_to_it():
    play, systems = runpy.run_path("tasks.py")["agent"], set()

    def agent(endpoint, problem):
        systems.add(problem.system)
        return play(endpoint, problem) * 0 + 1

    def replies(completions):
        return [sum(message["role"] == "assistant" for message in one) for one in completions]

    settings = {"model": "start", "max_tokens": 2, "system_prompt": "Be brief."}
    assert (
        evaluate(EvalConfig(limit=2, **settings), agent=agent, rewards=[replies], quiet=True)["reward"] == 4
    )
    assert systems == {"Be brief."}
    train(
        TrainConfig(steps=1, prompts_per_step=1, group_size=2, eval_size=0, out="python", **settings),
        agent=agent,
        quiet=True,
    )
    assert "must be passed as agent=" in forked.fastrl("train python/config.toml").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --agent tasks.py", "must be file.py:function"),
        ("train --agent tasks.py:prefer", "must be a function of (endpoint, problem)"),
        ("eval --agent tasks.py:os", "must be a function of (endpoint, problem)"),
        ("train --agent tasks.py:agent --env nim", "env cannot be used with an agent"),
        ("train --agent tasks.py:agent --algorithm sea --judge person", "sea cannot be used with an agent"),
        ("eval --agent tasks.py:agent --probes", "probes cannot be used with an agent"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_before_the_model_is_loaded(line, cause):
    status, _, err = forked.fastrl(f"{line} --model missing")
    assert status
    assert cause in err


def test_the_example_plays():
    pytest.importorskip("agents")
    status, out, err = forked.fastrl(
        f"eval --model start --agent {EXAMPLE}:run --limit 2 --max-tokens 4 --json"
    )
    assert (status, err, json.loads(out)["lost_episodes"]) == (0, "", 0)
