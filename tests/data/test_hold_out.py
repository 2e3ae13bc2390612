import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.data.problems import hold_out
from fastrl.types import Problem


def prompts(problems):
    return {problem.prompt for problem in problems}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40), max_size=80), st.integers(1, 20), st.integers())
def test_the_split_is_a_partition_with_no_shared_prompt(numbers, count, seed):
    problems = [Problem(str(number), source=str(row)) for row, number in enumerate([-1, -2, *numbers])]
    train, held = hold_out(problems, count, seed)
    assert sorted(train + held, key=lambda problem: int(problem.source)) == problems
    assert not prompts(train) & prompts(held)
    assert len(prompts(held)) == max(1, min(count, len(prompts(problems)) // 5))
    assert prompts(hold_out(problems[::-1], count, seed)[1]) == prompts(held)


def test_the_seed_chooses_the_split():
    problems = [Problem(str(number)) for number in range(100)]
    assert hold_out(problems, 10, 0) == hold_out(problems, 10, 0) != hold_out(problems, 10, 1)
    assert hold_out(problems, 0, 0) == (problems, [])


def test_one_prompt_in_three_spellings_cannot_be_split():
    problems = [Problem("2 + 2"), Problem(" 2  + 2\n"), Problem([{"role": "user", "content": "2 + 2"}])]
    with pytest.raises(ValueError, match="1 distinct prompt"):
        hold_out(problems, 1, 0)
