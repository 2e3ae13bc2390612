from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.rewards import math_reward, symbolic

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)

# completion, gold answers that it meets, gold answers that it misses
PLAIN = [
    ("3 + 4 = 7.", [7, 7.0, "7", "3+4=<<3+4=7>>7\n#### 7", r"so $\boxed{7}$, not 8"], [3, 4, 7.5]),
    ("It is 10-3", [3], [-3]),
    ("It is 10 -3", [3], [-3]),
    ("3 - 10 = -7", [-7, "\u22127"], [7]),
    ("Result:\n- 7", [7], [-7]),
    ("She lost -$1,250.50.", [-1250.5], [1250.5, 50, -250.5]),
    ("Count 1,2,3", [3], [123]),
    ("That makes 3/4.", [0.75, r"\frac{3}{4}", r"\dfrac34", "6/8"], [3, 4]),
    (r"So $-1\frac{1}{2}$", [-1.5, "-1 1/2"], [0.5, 2]),
    ("About 0.333333", ["1/3"], [0.33]),
    ("0.3", [0.1 + 0.2, ".3", "3e-1"], ["1/3"]),
    ("0.0000002", [2e-7], [1e-7, 0]),
    ("12345678901234567891", [12345678901234567891], [12345678901234567890]),
    ("The area is 25 m^2", [25, r"25 \text{ cm}^2"], [2]),
    ("It is 50%.", [50, 0.5, r"50\%"], [5]),
    ("1/0", [], [0, 1]),
    ("I do not know", [], [0]),
    ("", [], [0, "yes"]),
    (r"\boxed{1} no, \boxed{10{,}080} in 3 steps", [10080, r"10,\!080"], [1, 3]),
    (r"\boxed{x = 90^\circ}", [90], [9]),
    (r"\boxed{\$18}, as \boxed{} asks, and \boxed{5", [18], [5]),
    ("#### 18 dollars for all 3 days", [18], [3]),
    ("#### 18\nCheck: 9 * 2", [18], [2]),
    ("#### The answer is 18.", [18], [1]),
    ("#### Step 2\nWe get 18.", [18], [2]),
    ("#### 2. Add them\nWe get 18.", [18], [2]),
    ("It is 10", ["First we add the spoons, 15-5=10 spoons.\n 10", [9, 10]], [[8, 9]]),
    ("The oldest is **Evelyn**.", ["Evelyn", r"\text{evelyn}"], ["Eve", "oldest"]),
    ("The answer is New York. I hope so", ["new york"], ["York"]),
    (r"\boxed{\text{(C)}}", ["C", "(C)"], ["B"]),
    (r"\boxed{on}", ["on"], ["no"]),
    ("It is not positive", [], ["positive"]),
    ("positive or negative", [], ["positive", "negative"]),
    ("On March 3", ["March 3"], ["April 3"]),
]
FORMULAS = [
    (r"\boxed{\frac{1}{\sqrt{2}}}", [r"\frac{\sqrt2}{2}"], [r"\sqrt{2}", 2]),
    (r"\boxed{(x+1)^2}", ["x^2+2x+1"], ["x^2+1"]),
    (r"\boxed{\sin^2 x + \cos^2 x + y}", ["y+1"], ["y"]),
    (r"\boxed{2^{10}}", [1024], [2, 10]),
    (r"\boxed{2x = 4y}", ["x = 2y"], ["x = 3y"]),
    (r"\boxed{(3, \pi/2)}", [r"\left( 3, \frac{\pi}{2} \right)"], [r"(\frac{\pi}{2}, 3)"]),
    (r"\boxed{\{2, 1\}}", ["1, 2"], ["1, 3", 1]),
    (r"So we get $\sqrt{8}$ in the end.", [r"2\sqrt{2}"], [8]),
    ("The sum is 1 + x.", ["x+1"], ["x+2"]),
    ("We have 8 apples", ["2^3"], ["3^2"]),
    (r"\boxed{3 \text{ or } 4}", [], [3, 4]),
]


def check(text, right, wrong):
    assert math_reward([text] * len(right + wrong), right + wrong) == [1.0] * len(right) + [0.0] * len(wrong)


@pytest.fixture
def no_worker(monkeypatch):
    monkeypatch.setattr(symbolic, "_remembered", None)


@pytest.mark.parametrize(("text", "right", "wrong"), PLAIN)
def test_numbers_and_words_need_no_worker(no_worker, text, right, wrong):
    check(text, right, wrong)


@pytest.mark.parametrize(("text", "right", "wrong"), FORMULAS)
def test_formulas(text, right, wrong):
    check(text, right, wrong)


@pytest.mark.parametrize("gap", [" ", "\n", ". "])
def test_a_marked_answer_survives_the_prose_after_it(no_worker, gap):
    check("#### -1,250" + gap + "and so it goes on " * 60, [-1250], [1250, 250, -1])


def test_chat_completions():
    assert math_reward([[{"role": "assistant", "content": "7"}]], answer=[7], prompts=["?"]) == [1.0]


@pytest.mark.parametrize("gold", [None, float("nan"), " "])
def test_a_missing_gold_answer_is_an_error(gold):
    with pytest.raises(ValueError, match="the gold answer is"):
        math_reward(["7"], [gold])


@quick
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from(["{}", "{:,}", "{:,}.00"]),
    st.sampled_from(["12 + 5 = {}.", "It is {} eggs", "#### {}\nfrom 3", "\\boxed{{{}}} of 9", "**{}**"]),
)
def test_any_integer_in_any_spelling(number, spelling, sentence):
    check(sentence.format(spelling.format(number)), [number, float(number)], [number + 1, -number or 1])


@quick
@given(st.integers(-30, 30), st.integers(1, 30), st.integers(-30, 30), st.integers(1, 30))
def test_fractions_agree_with_exact_arithmetic(a, b, c, d):
    assert math_reward([f"It is {a}/{b}."], [rf"\frac{{{c}}}{{{d}}}"]) == [Fraction(a, b) == Fraction(c, d)]


@pytest.mark.parametrize(
    "unit", ["\\boxed{", "{", "9", "1,", "1 ", "$", "\\(", "#### ", " ", "\\text{", "-", "a"]
)
def test_degenerate_output_is_wrong(unit):
    for text in [unit * 20_000, "#### " + unit * 20_000, "\\boxed{" + unit * 20_000 + "}"]:
        check(text, [], [7, "yes"])


@pytest.mark.parametrize("text", [r"It is 2\sqrt{3}", r"It is 2\pi.", "So 2^5", "About 2 million"])
def test_a_number_that_only_begins_the_answer_is_not_the_answer(text):
    assert math_reward([text, "It is 2 pies."], [2, 2]) == [0.0, 1.0]


def test_a_gold_answer_may_be_an_array_scalar():
    torch = pytest.importorskip("torch")
    assert math_reward(["72"], [torch.tensor(72)]) == [1.0]
