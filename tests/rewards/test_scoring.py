import asyncio
import functools
import math
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.rewards import RewardError, math_reward
from fastrl.rewards.scoring import Scorer
from fastrl.types import Problem

CHAT = [{"role": "user", "content": "2+2?"}]
PROBLEMS = [Problem("1+1?", {"answer": 2}, "a.csv, line 2"), Problem(CHAT, {"answer": 4}, "a.csv, line 3")]
BATCH = (PROBLEMS, ["2", "five"], [[1], [2, 3]])


def returning(result):
    def constant():
        return result

    return constant


def test_the_calling_convention():
    seen = {}

    def spy(trainer_state, log_extra, log_metric, **kwargs):
        seen.update(kwargs)
        log_extra("note", ["a", "b"])
        log_metric("m", 1)
        log_metric("m", torch.tensor(2.0))
        return [trainer_state.global_step, trainer_state.max_steps]

    scores = Scorer([spy, math_reward], [1, 10]).score(*BATCH, step=3, max_steps=9)
    assert seen == {
        "groups": [0, 1],
        "prompts": ["1+1?", CHAT],
        "completions": ["2", [{"role": "assistant", "content": "five"}]],
        "completion_ids": [[1], [2, 3]],
        "answer": [2, 4],
    }
    assert scores.total == [13.0, 9.0]
    assert scores.by_function == {"spy": [3.0, 9.0], "math_reward": [1.0, 0.0]}
    assert (scores.metrics, scores.extras) == ({"m": 1.5}, {"note": ["a", "b"]})


def test_partials_and_objects_get_what_they_name():
    def length(completion_ids, *, scale, offset=0):
        return [scale * len(ids) + offset for ids in completion_ids]

    class Echo:
        def __call__(self, answer):
            return answer

    scorer = Scorer([functools.partial(length, scale=1), functools.partial(length, scale=3), Echo()])
    assert scorer.score(*BATCH).by_function == {"length": [1, 2], "length_2": [3, 6], "Echo": [2, 4]}


def test_a_function_cannot_edit_the_batch():
    def vandal(prompts, completion_ids):
        prompts[1][0].clear()
        completion_ids[0].clear()
        return [0, 0]

    Scorer([vandal]).score(*BATCH)
    assert (CHAT[0]["content"], BATCH[2][0]) == ("2+2?", [1])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(-9, 9), *[st.none() | st.floats(-9, 9)] * 2), min_size=1, max_size=4))
def test_the_total_is_a_weighted_sum_of_what_applies(rows):
    total = Scorer([returning(row[1:]) for row in rows], [row[0] for row in rows]).score(*BATCH).total
    table = np.array(rows, dtype=float)
    for got, column in zip(total, table.T[1:], strict=True):
        assert got == (None if np.isnan(column).all() else pytest.approx(np.nansum(table[:, 0] * column)))


@pytest.mark.parametrize(
    "result",
    [
        (True, False),
        np.array([1, 0]),
        [np.True_, np.float32(0)],
        torch.tensor([1.0, 0.0], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1), torch.tensor([0.0])],
    ],
)
def test_kinds_of_number(result):
    values = Scorer([returning(result)]).score(*BATCH).by_function["constant"]
    assert [(type(value), value) for value in values] == [(float, 1.0), (float, 0.0)]


@pytest.mark.parametrize("bad", [math.nan, -math.inf, 1e39, 10**400, "1", [1], 1j, torch.ones(2)], ids=type)
def test_a_bad_value_is_traced_to_its_row(bad):
    with pytest.raises(RewardError, match=r"constant returned .* completion 1 \(a.csv, line 3\): 'five'"):
        Scorer([returning([0, bad])]).score(*BATCH)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (returning([1]), "constant returned 1 rewards for 2 completions"),
        (returning(None), "returned None, not a list of 2"),
        (returning("10"), "returned '10', not a list of 2"),
        (lambda solution, **kwargs: [], r"needs 'solution', which the data lacks.*\['answer'\]"),
        (lambda answer: [1 / (a - 4) for a in answer], r"ZeroDivisionError.*completion 1 \(a.csv, line 3\)"),
        (lambda: sys.exit(3), "raised SystemExit: 3"),
    ],
)
@pytest.mark.parametrize("timeout", [None, 30])
def test_a_failure_is_named(function, message, timeout):
    with pytest.raises(RewardError, match=message):
        Scorer([function], timeout=timeout).score(*BATCH)


def test_async_functions_overlap_on_one_loop_even_inside_another():
    barrier = asyncio.Barrier(2)  # binds to the first loop that waits on it

    async def meet(answer):
        await barrier.wait()
        return answer

    async def notebook():
        return scorer.score(*BATCH).total

    scorer = Scorer([meet, meet], timeout=30)
    assert scorer.score(*BATCH).total == asyncio.run(notebook()) == [4.0, 8.0]


def test_an_async_failure_keeps_its_cause():
    async def judge():
        raise TimeoutError("no reply")

    with pytest.raises(RewardError, match="judge raised TimeoutError: no reply") as caught:
        Scorer([judge]).score(*BATCH)
    assert isinstance(caught.value.__cause__, TimeoutError)


def test_timeouts():
    cancelled = threading.Event()

    def stuck():
        cancelled.wait(30)

    async def asleep():
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.set()

    for function in [stuck, asleep]:
        with pytest.raises(RewardError, match=f"{function.__name__} timed out after 0.3 s"):
            Scorer([function], timeout=0.3).score(*BATCH)
    assert cancelled.wait(5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least one"),
        ((["math"],), "must be callable"),
        (([math_reward], [1, 2]), "2 reward weights for 1"),
        (([math_reward], [math.nan]), "must be finite"),
        (([math_reward], None, 0), "positive number of seconds"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        Scorer(*arguments)
