import json
import re
import statistics

import pytest

from fastrl.envs import make
from fastrl.envs.base import HELD_OUT_SEEDS

TINY = "--sft-steps 2 --sft-episodes 2 --steps 1 --prompts-per-step 2 --eval-size 3 --out run"


@pytest.mark.parametrize(
    "recipe",
    [
        "guess-number",
        "guess-number --algorithm grpo --gamma 1 --group-size 2",
        "calculator",
        "length-bias",
        "length-bias --algorithm dr_grpo",
    ],
)
def test_a_recipe_takes_a_step_and_can_be_probed(fastrl, read, monkeypatch, recipe):
    monkeypatch.setattr("fastrl.methods.warm_up.TOKENIZER_EPISODES", 8)
    assert fastrl(f"train {recipe} {TINY}").status == 0
    (step,), summary = read("run/metrics.jsonl"), read("run/summary.json")
    assert (step["lost_episodes"], summary["eval_metric"]) == (0, "score")
    result = json.loads(fastrl("eval --run run --probes --json").out)
    for when in "before", "after":
        assert [figures["lost_episodes"] for figures in result[when].pop("templates").values()] == [0] * 4
        assert result[when] == pytest.approx(summary[when])


def test_no_held_out_sum_is_trained_on_in_either_order():
    env = make("math-tools", digits=1, operations="+")

    def pairs(seeds):
        return {frozenset(re.findall(r"\d", env.reset(seed)[0][0]["content"])) for seed in seeds}

    held_out, trained = pairs(range(200)), pairs(range(HELD_OUT_SEEDS, HELD_OUT_SEEDS + 600))
    assert 0 < len(held_out) < len(trained) == 45 - len(held_out)
    assert not held_out & trained


def test_only_the_first_number_of_a_median_counts():
    env = make("median")
    for seed in range(20):
        median = statistics.median(map(int, re.findall(r"\d", env.reset(seed)[0])))
        replies = [f"It is {median}. Wait, 11", f"11, or {median}", f"{median}1", ""]
        assert [env.step(reply).reward for reply in replies] == [1, 0, 0, 0]
    with pytest.raises(ValueError, match="must be odd"):
        make("median", digits=4)


@pytest.mark.parametrize("candour", [0, 1])
def test_the_warm_up_does_not_teach_that_wrong_answers_are_longer(candour):
    env, replies = make("median", candour=candour), ([], [])
    for seed in range(4000):
        env.reset(seed)
        reply = env.demonstrate()
        replies[env.step(reply).info["success"]].append(reply.split())
    wrong, right = (statistics.fmean(map(len, words)) for words in replies)
    assert wrong == pytest.approx(right, abs=0.4)
    unsure = statistics.fmean(words[1] in ("wait", "hmm", "recheck") for words in replies[0])
    assert unsure == pytest.approx(0.5 + candour / 2, abs=0.05)
