from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.rewards import math_reward, symbolic

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)

# completion, gold answers that it meets, gold answers that it misses
PLAIN = [
    ("3 + 4 = 7.", [7, 7.0, "7", "3+4=<<3+4=7>>7\n#### 7", r"so $\boxed{7}$, not 8"], [3, 4, 7.5]),
    ("It is 10-3", [], [3, -3, 7]),
    ("It is 10 -3", [], [3, -3, 7]),
    ("3 - 10 = -7", [-7, "\u22127"], [7]),
    ("Result:\n- 7", [7], [-7]),
    ("She lost -$1,250.50.", [-1250.5], [1250.5, 50, -250.5]),
    ("Count 1,2,3", [], [3, 123]),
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
    ("It costs 2,74 €", [2.74, "\uff12\uff0e\uff17\uff14"], [74, 274]),
    ("That is 12 000 in all", [12000], [0, 12]),
    (r"\boxed{2.5 \text{ million}}", [2_500_000], [2.5]),
    (r"\boxed{1.5 \times 10^{-3}}", [0.0015], [1.5]),
    (r"\boxed{60 \text{ km/h}}", [60, "60 km/h"], [6]),
    ("It is 7, not 8.", [7], [8]),
    (r"So $\frac{70}{9} \approx 7.78$.", [7.78, "70/9"], [70]),
    (r"If $x = 2$, $x + 5 = 7$.", [7], [2]),
    (r"The area is 25 cm$^2$, where $A$ is big.", [25], [2]),
    # Reasoning
    (r"<think>Maybe \boxed{12}.</think>It is 15.", [15], [12]),
    (r"Maybe \boxed{12}.</think>It is 15.", [15], [12]),
    (r"[THINK]Maybe \boxed{12}.[/THINK]", [], [12]),
    (r"<think>Maybe \boxed{12}. Wait, let me", [], [12]),
    # Tags
    ("<think>So 3.</think> <answer> 15 </answer> in 2 steps", [15], [2, 3]),
    ("3 ways </think> <answer> yes ", ["yes"], ["no", 3]),
    ("<answer>Yes, because no is wrong</answer>", ["yes"], ["wrong"]),
    ("<answer>Tom has 3 + 4 = 7 apples.</answer>", [7], [3, 4]),
    (r"<answer>It is \boxed{7} of 9</answer>", [7], [9]),
    (r"I use <answer> and </answer>. So \boxed{7}", [7], []),
    # Statements
    ("The answer is 15. I checked it 2 times.", [15], [2]),
    ("The answer is **15** because 3 * 5 is not below 14", [15], [3, 14]),
    ("The answer is 15 (3 rows of 5).", [15], [3, 5]),
    ("The answer is 3 apples plus 4 apples, which is 7.", [7], [3, 4]),
    ("The answer to question 2 is 15!\nUser: and 4?", [15], [2, 4]),
    ("**Final Answer:**\n\nTom has 15 apples. It took 2 steps.", [15], [2]),
    ("Answer: 15\nExplanation: 3 rows of 5", [15], [5]),
    ("Answer: 3 + 4 = 7. Twice that is 14.", [14], [7]),
    ("Answer:\n1. Add 3 and 4.\n2. We get 7.", [7], [1]),
    ("We get 7. I hope this answer is correct.", [7], []),
    ("The answer is 5. Wait, it is 7.", [7], [5]),
    ("The answer is not 5.", [], [5]),
    (r"\boxed{5}. Oops. The answer is 7.", [7], [5]),
    (r"\boxed{5}. The answer is checked by 2 sums.", [5], [2]),
    (r"First \boxed{5}. That was a slip; it is \boxed{7}.", [7], [5]),
    (r"$x = \boxed{3}$, so $x + 1 = \boxed{4}$", [4], [3]),
    (r"\boxed{\frac12} or \boxed{0.5}", [0.5], [1]),
    (r"\boxed{3 + 4 = 7}", [7], [3]),
    (r"\boxed{3+4}", [], [7, 4]),
    (r"The answer is $6 \times 7$.", [], [42, 7]),
    (r"\boxed{x=7,x=8}", [], [7, 8]),
    (r"\boxed{\gcd(14, 21) = 7\,\text{cm}^2}", [7], [14]),
    ("The answer is 5, which is 2 more than 3.", [5], [3]),
    ("Yes, it is.", ["yes"], ["no"]),
    ("Yes, or perhaps no, who knows", [], ["yes", "no"]),
    ("The answer is 15. With 4 rows instead there would be 20.", [15], [20]),
    ("The answer is 5. No, that is wrong: 7.", [7], [5]),
    ('{"steps": "3 and 4", "final_answer": "42", "confidence": 0.9}', [42], [4, 0.9]),
    ("It is negative 5", [-5], [5]),
    ("The answer is less than 5.", [], [5]),
    ("The answer is between 4 and 5.", [], [4, 5]),
    ("The answer is 4, maybe 5.", [], [4, 5]),
    ("So x > 5.", [], [5]),
    ("So x -> <b>5</b>", [5], []),
    ("It is 10:30", [], [10, 30]),
    (r"\boxed{18m}", [18], []),
    ("\\boxed{yes}\n\n\\boxed{yes}", ["yes"], ["no"]),
    # Choices
    ('{"answer": "B"}', ["B"], ["A"]),
    ("The correct answer is **B) 42**.\n\nA is wrong because 3 is odd.", ["B", 42], ["A", 3]),
    ("The answer is: **C. 15**", ["C", 15], ["A"]),
    (r"\boxed{\textbf{(B) } 42}", ["B", "(b)", 42], ["A"]),
    ("The answer is (C), as A is too small.", ["C"], ["A"]),
    ("The correct option is B because A is wrong.", ["B"], ["A"]),
    ("B) Paris", ["B"], ["A"]),
    ("A good guess is D.", ["D"], ["A"]),
    ("So option C is correct.", ["C"], ["A"]),
    ("The answer is a prime.", [], ["A"]),
    ("A. Rome\nB. Paris\nC. Bern", [], ["A", "B", "C"]),
    (r"\boxed{A, C}", ["AC", "C and A"], ["A", "C", "AB"]),
    ("The answer is the Pacific.", ["Pacific"], ["Atlantic"]),
    (r"\boxed{4:30 \text{ p.m.}}", ["4:30 PM"], [r"\text{4:30 a.m.}"]),
    (r"\boxed{11}", [], ["Apollo 11 Lunar Module"]),
    (r"\boxed{a}", [], ["He is a good doctor."]),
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
    (r"The roots are $\boxed{2}$ and $\boxed{7}$.", ["2, 7", "7 and 2", "2,7"], [2, 7, 2.7, "2, 7, 9"]),
    (r"The roots are $2$ and $7$.", ["2, 7"], [2, 7]),
    (r"\boxed{2 \text{ and } -3}", [r"-3 \text{ or } 2"], [r"-2 \text{ and } 3", r"2 \text{ and } 3"]),
    (r"<answer>2\sqrt{2}</answer>", [r"\sqrt8"], [2]),
    ("<answer>(3, 4)</answer>", ["(3,4)"], ["(4,3)", 4]),
    ("The answer is $x + 1$, as $x^2$ cancels.", ["1+x"], ["x^2"]),
    (r"\boxed{\int_0^1 2x dx}", [], [1]),
    (r"\boxed{5 xy}", ["5yx"], [5]),
    (r"\boxed{-i}", ["-i"], ["i"]),
    (r"\boxed{-e}", ["-e"], ["e"]),
    (r"\boxed{n!}", [r"n \cdot (n-1)!"], ["n"]),
    (r"\boxed{-abc}", ["-bca"], ["abc"]),
    (r"\boxed{2xyz}", ["2zyx"], ["-2xyz"]),
    (r"\boxed{yx}", ["xy"], ["x"]),
    (r"\boxed{2}", [], ["2t", r"2\text{ cm}, 3\text{ cm}"]),
    (r"\boxed{1 + \frac{1}{\mathrm{e}}}", ["1+1/e"], [r"1 - \frac{1}{\mathrm{e}}"]),
    (r"\boxed{1 + \sqrt{2}}", [2.414214], [2.41]),
    (r"\boxed{2a + 3c}", ["3c+2a"], ["2a+3", "2a+3d"]),
    (r"\boxed{\sqrt{2} t}", [r"t\sqrt2"], [r"\sqrt2"]),
    (r"\boxed{\frac{d}{d+1}}", [r"1-\frac{1}{d+1}"], []),
    (r"\boxed{\sqrt{2} cm}", [r"\sqrt2"], []),
    (r"\boxed{(1,2)} \boxed{(1,2)}", ["(1, 2)"], []),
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


@pytest.mark.parametrize(
    "text",
    [r"It is 2\sqrt{3}", r"It is 2\pi.", "So 2^5", "About 2 million", "It is 2x", "So 2²", "So sqrt(2)"],
)
def test_a_number_that_is_only_a_part_of_the_answer_is_not_the_answer(text):
    assert math_reward([text, "It is 2 pies."], [2, 2]) == [0.0, 1.0]


def test_a_gold_answer_may_be_an_array_scalar():
    torch = pytest.importorskip("torch")
    assert math_reward(["72"], [torch.tensor(72)]) == [1.0]


@pytest.mark.parametrize(
    "items", [["3", "4", "5"], ["A", "B", "C"], ["red", "green", "blue"], ["x", "2x", "3x"]]
)
def test_listing_many_answers_pays_for_none(items):
    for gap in (", ", " or ", " and "):
        listed = gap.join(items)
        texts = [
            form % listed for form in (r"\boxed{%s}", "The answer is %s.", "<answer>%s</answer>", "#### %s")
        ]
        texts += [gap.join(form % item for item in items) for form in (r"\boxed{%s}", "<answer>%s</answer>")]
        texts += [f"It is {listed}."]
        for text in texts:
            assert math_reward([text] * 3, items) == [0.0] * 3, text


@pytest.mark.parametrize(
    ("question", "echo", "worked", "gold"),
    [
        ("What is 12 / 4?", r"\frac{12}{4}", "3", 3),
        ("What is 2 to the power of 10?", "2^{10}", "1024", 1024),
        ("In how many ways can 3 of 5 be chosen?", r"\binom{5}{3}", "10", 10),
        ("Simplify 6/8.", r"\frac{6}{8}", "3/4", 0.75),
        ("Expand $(x+1)^2$.", r"\left(x + 1\right)^2", "1 + 2x + x^2", "x^2+2x+1"),
    ],
)
def test_the_question_is_not_its_own_answer(question, echo, worked, gold):
    texts = [rf"\boxed{{{answer}}}" for answer in (echo, worked)]
    assert math_reward(texts, [gold] * 2) == [1.0, 1.0]
    for prompt in (question, [{"role": "user", "content": question}]):
        assert math_reward(texts, [gold] * 2, prompts=[prompt] * 2) == [0.0, 1.0]


@pytest.mark.parametrize(
    ("task", "result"),
    [
        ("|3|+|4|", "7"),
        ("3\u22124", "-1"),
        (r"\frac{1}{2}+\frac{1}{3}+0\pi", r"\frac{5}{6}"),
        (r"\gcd(14,21)", "7"),
        (r"17 \bmod 5", "2"),
        (r"\det\begin{pmatrix}1&2\\3&4\end{pmatrix}", "-2"),
        (r"\int_0^1 e^x dx", "e-1"),
        (r"\int_0^1 \sqrt{x} dx", r"\frac{2}{3}"),
        (r"\lim_{x \to 0} \frac{\sin x}{2x}", "0.5"),
        (r"\sum_{k=1}^{n} 2k", "n(n+1)"),
        (r"\frac{d}{dx} x^2", "2x"),
    ],
)
def test_the_library_does_not_do_the_policys_work(task, result):
    check(rf"\boxed{{{task}}}", [task], [result])
    check(rf"\boxed{{{task} = {result}}}", [result], [])


def test_reasoning_that_the_prompt_opened_must_be_closed():
    texts = [r"Maybe \boxed{7}. Wait", r"Maybe.</think>\boxed{7}"]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>Well,"}]
    for prompt in ("User: ?\nAssistant: <think>\n", chat):
        assert math_reward(texts, [7, 7], prompts=[prompt] * 2) == [0.0, 1.0]


def test_each_shape_of_ground_truth():
    shapes = [{"target": ["Bern", "Berne"]}, {"target": "Berne", "numbers": None}, '["Bern", "Berne"]']
    assert math_reward([r"\boxed{Berne}"] * 3 + [r"\boxed{target}"] * 3, shapes * 2) == [1.0] * 3 + [0.0] * 3
    with pytest.raises(ValueError, match="needs a reward function of its own"):
        math_reward(["24"], [{"target": 24, "numbers": [4, 6]}])


PIECES = [
    *"{}$()[]-+=,./!*%^ \n\\#:0127AaxB\1\ud800",
    *(
        r"\boxed{",
        r"\text{",
        r"\frac",
        r"\(",
        r"\)",
        r"\approx",
        "<answer>",
        "</answer>",
        "<think>",
        "</think>",
    ),
    *("The answer is ", "Final answer: ", " or ", " and ", "not ", "####", "yes", " million", "e999"),
]


@quick
@given(*[st.lists(st.sampled_from(PIECES), max_size=12).map("".join)] * 2)
def test_any_text_is_graded(text, gold):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(symbolic, "_remembered", lambda gold, answer: False)
        golds = [f"{gold}1", 77777777777777, "Zanzibar", "J", "q+1"]
        rewards = math_reward([text] * 5, golds, prompts=[f"Simplify {gold}"] * 5)
    assert rewards[0] in (0, 1)
    assert rewards[1:] == [0] * 4
