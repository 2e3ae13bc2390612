import pytest
import tiny
import torch

from fastrl import Engine, SamplingParams
from fastrl.demos.addition import addition_problems
from fastrl.rewards import RewardError
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.collector import Collector
from fastrl.types import Problem


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny.model(), tiny.tokenizer())


def answer_as_reward(answer):
    return answer


def test_each_trajectory_has_its_own_prompt_reward_and_log_probs(engine):
    problems = [
        Problem("one", {"answer": 1}),
        Problem("three", {"answer": 3}),
        Problem("?", {"answer": None}),
    ]
    collector = Collector(engine, Scorer([answer_as_reward], [2]), chat=False)
    trajectories, metrics = collector.collect(problems, SamplingParams(n=2, max_tokens=5, seed=0))
    assert [(t.group, t.reward) for t in trajectories] == [
        (0, 2),
        (0, 2),
        (1, 6),
        (1, 6),
        (2, None),
        (2, None),
    ]
    assert metrics.pop("scoring_seconds") >= 0
    assert metrics == {"rewards/answer_as_reward": 2}
    model = tiny.model()
    for t in trajectories:
        prompt, completion = t.token_ids[: t.actions[0]], t.token_ids[t.actions[0] :]
        assert engine.tokenizer.decode(prompt) == problems[t.group].prompt
        expected = tiny.logprobs(model, prompt, completion).gather(1, torch.tensor(completion)[:, None])
        assert t.logprobs == pytest.approx(expected.flatten().tolist(), abs=1e-4)
        assert t.terminated == (completion[-1] == tiny.EOS)


OWN_SYSTEM = [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("prompt", "chat", "system", "text"),
    [
        ("hi", True, None, "<start>user\nhi<end>\n<start>assistant\n"),
        ("hi", True, "be brief", "<start>system\nbe brief<end>\n<start>user\nhi<end>\n<start>assistant\n"),
        (OWN_SYSTEM, True, "be brief", "<start>system\nown<end>\n<start>user\nhi<end>\n<start>assistant\n"),
        ("hi", False, "be brief", "be brief\n\nhi"),
    ],
)
def test_how_a_prompt_reaches_the_model(engine, prompt, chat, system, text):
    collector = Collector(engine, Scorer([answer_as_reward]), chat, system)
    assert engine.tokenizer.decode(collector.encode(Problem(prompt))) == text


@pytest.mark.parametrize(("prompt", "cause"), [("", "empty"), ("x" * 300, "too long")])
def test_a_bad_prompt_is_named_by_its_source(engine, prompt, cause):
    with pytest.raises(ValueError, match=f"a.csv, line 4: .*{cause}"):
        Collector(engine, Scorer([answer_as_reward]), False).encode(Problem(prompt, {}, "a.csv, line 4"))


def test_log_extra_needs_a_value_for_each_completion(engine):
    def reward(completions, log_extra):
        log_extra("note", ["only one"])
        return [0] * len(completions)

    with pytest.raises(RewardError, match=r"log_extra\('note'\) got 1 values for 2"):
        Collector(engine, Scorer([reward])).collect([Problem("a")], SamplingParams(n=2, max_tokens=1))


def test_no_held_out_sum_is_trained_on_in_either_order():
    def operands(problem):
        numbers = sorted(int(word) for word in problem.prompt.replace("?", " ").split() if word.isdigit())
        assert sum(numbers) == int(problem.columns["answer"])
        return tuple(numbers)

    train, held_out = addition_problems(100)
    assert len(train) > len(held_out) == 100
    assert not set(map(operands, train)) & set(map(operands, held_out))
