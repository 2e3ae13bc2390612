import json
import re
import threading
import urllib.request
from pathlib import Path
from statistics import fmean

import pytest

from fastrl.cli import main
from fastrl.rewards import PersonJudge
from fastrl.train import TrainConfig

SEA = {"algorithm": "sea", "group_size": 5, "ensemble_size": 3, "burn_in": 1, "replay_updates": 1}
KINDS = {
    "grpo": {"algorithm": "grpo", "group_size": 3},
    "mtpo": {"algorithm": "mtpo", "env": "teacher", "max_turns": 2, "kl_coef": 0.01},
    "sea": SEA,
    "offline": {"algorithm": "sea", "sea_mode": "offline", "env": "menu", "replay_updates": 1},
}


def untimed(metrics):
    return [{name: value for name, value in line.items() if "second" not in name} for line in metrics]


def keys(pairs):
    return [(str(pair.prompt), frozenset([str(pair.a), str(pair.b)])) for pair in pairs]


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_same_and_asks_nothing_twice(run, lines, literate, kind):
    settings = KINDS[kind] | {"eval_every": 2, "eval_temperature": 1.0, "save_every": 2}
    whole = literate()
    expected = run(whole, "whole", **settings)
    assert len(lines("whole/labels.jsonl")) == len(whole.asked) == len({*keys(whole.asked)})
    assert expected["queries"] == lines("whole/metrics.jsonl")[-1]["queries"] > 0
    assert expected["queries"] + expected["eval_queries"] == len(whole.asked)

    first, second = literate(fail_after=0.7 * len(whole.asked)), literate()
    with pytest.raises(KeyboardInterrupt):
        run(first, **settings)
    for late in sorted(Path("run/checkpoints").iterdir())[1:]:  # as after a kill: labels outrun the weights
        late.unlink()
    summary = run(second, resume=True, **settings)
    assert keys(first.asked + second.asked) == keys(whole.asked)
    assert untimed(lines("run/metrics.jsonl")) == untimed(lines("whole/metrics.jsonl"))
    assert summary | {"out": 0, "seconds": 0} == expected | {"out": 0, "seconds": 0}
    for name in ("model/model.safetensors", "episodes.jsonl"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.parametrize("settings", [{"group_size": 4}, {"algorithm": "mtpo"}])
def test_the_policy_comes_to_beat_its_start(run, literate, settings):
    summary = run(literate(), steps=12, prompts_per_step=8, eval_size=24, eval_temperature=1.0, **settings)
    assert (summary["eval_metric"], summary["eval_before"]) == ("win_rate", 0.5)
    assert summary["eval_after"] > 0.75


def test_win_rate_counts_ties_half_and_leaves_out_skips(run):
    verdicts = iter([0.6, 0.99, 0.5, None, 0.2])
    summary = run(lambda prompt, a, b: next(verdicts), steps=0, eval_size=5, eval_temperature=1.0)
    assert (summary["eval_after"], summary["after"]["compared"]) == (2.5 / 4, 4)
    assert summary["after"]["preference"] == pytest.approx(fmean([0.6, 0.99, 0.5, 0.2]))
    assert (summary["queries"], summary["eval_queries"]) == (0, 5)


def test_conversations_get_p_and_its_complement_at_their_end_or_nothing_if_skipped(run, lines):
    verdicts = iter([0.8, None])
    settings = KINDS["mtpo"] | {"env_args": {"rewards": False}, "prompts_per_step": 2, "eval_size": 0}
    assert run(lambda prompt, a, b: next(verdicts), steps=1, **settings)["eval_after"] is None
    rewards = [turn["reward"] for episode in lines("run/episodes.jsonl") for turn in episode["turns"]]
    assert rewards == pytest.approx([0, 0.8, 0, 0.2, None, None, None, None])


def test_runs_share_a_label_file_and_count_as_if_alone(run, literate):
    judge, again = literate(), literate()
    first = run(judge, "one", labels=Path("shared.jsonl"), group_size=2, steps=2)
    second = run(again, "two", labels="shared.jsonl", group_size=2, steps=2)
    assert first["queries"] == second["queries"] == 8
    assert not again.asked
    assert not Path("one/labels.jsonl").exists()


def test_a_person_judges_a_whole_run_from_the_command_line(model, lines, monkeypatch, capsys):
    label, pages = PersonJudge.label, set()

    def press_left(url, count):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while count:
            if shown := json.load(opener.open(url + "state"))["pair"]:
                opener.open(url + "label", json.dumps({"id": shown["id"], "choice": "left"}).encode()).read()
                count -= 1

    def with_someone_there(self, pairs, give):
        pages.add(self)
        threading.Thread(target=press_left, args=[self.url, len(pairs)], daemon=True).start()
        label(self, pairs, give)

    monkeypatch.setattr(PersonJudge, "label", with_someone_there)
    flags = "--data data.jsonl --judge person --max-tokens 3 --prompts-per-step 2 --steps 2 --eval-size 3"
    assert main(f"train --model {model} {flags} --eval-temperature 1 --out run".split()) == 0
    assert "at most 2 queries a step, and 3 for an evaluation" in capsys.readouterr().out
    assert [line["left"] for line in lines("run/labels.jsonl")] == ["chosen"] * 7
    assert [page._server for page in pages] == [None]


@pytest.mark.parametrize(
    ("judge", "settings", "cause"),
    [
        (None, {"algorithm": "mtpo"}, "name a --judge"),
        (None, {"labels": "x.jsonl"}, "name a --judge"),
        (None, {"judge": "mine (from Python)"}, "judge= in Python"),
        ("nobody", {}, 'expected "file.py:function"'),
        ("person", {"algorithm": "ppo", "group_size": 1}, "at least 2"),
        ("person", {"algorithm": "sea", "group_size": 1}, "at least 2"),
        ("person", {"algorithm": "sea", "kl_coef": 0.1}, "beta"),
        ("person", {"sea_mode": "passive"}, "--algorithm sea"),
        ("person", {"labels": "data.jsonl"}, "line 1 is not a label"),
    ],
)
def test_bad_settings_fail_before_there_is_a_folder(run, judge, settings, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        run(judge, **settings)
    assert not Path("run").exists()


def test_a_judge_changes_only_defaults():
    assert TrainConfig(judge="person").reward == ()
    given = TrainConfig(judge="person", reward="math", group_size=3)
    assert (given.reward, given.group_size) == (("math",), 3)
