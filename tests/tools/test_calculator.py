import ast
import contextlib
import re
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastrl.envs.tools import ToolError, calculator

fuzz = settings(max_examples=100, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^3^2", "512"),
        ("-2**2", "-4"),
        ("2^-1 * 4", "2"),
        ("123456789 * 987654321 =", str(123456789 * 987654321)),
        ("1/3", "0.333333333333 (exactly 1/3)"),
        ("6 \u00d7 7 \u2212 007", "35"),
        ("sqrt(10^40)", str(10**20)),
        ("sqrt(2)", "1.41421356237"),
        ("8^(1/3)", "2"),
        ("1.001^5000", f"{1.001**5000:.12g}"),
        ("5! / comb(5, 2) + max(1, 2) + log(8, 2)", "17"),
        ("round(2.5) + round(-0.125, 2)", "2.87"),
        ("cos(PI) * 1e3", "-1000"),
        ("(-1)^(10^900)", "1"),
    ],
)
def test_answers(expression, answer):
    assert calculator(expression) == answer


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *(
            (huge, "too large")
            for huge in ["9**9**9**9", "1e999999999", "(10^9)!", "10^999*10", "0.1^(10^9)"]
        ),
        *((huge, "too large") for huge in ["comb(10^99, 10^9)", "round(1, 10^9)", "exp(700) * exp(700)"]),
        ("1 % 0", "division by zero"),
        ("(-8)^0.5", "not defined"),
        ("sqrt(1, 2)", "not defined"),
        ("2 +", "expected a number, found the end"),
        ("1,000", "expected an operator"),
        ("open('x')", "expected one of"),
        pytest.param("(" * 400 + "1" + ")" * 400, "nested", id="deep"),
        pytest.param("1+" * 600 + "1", "longer than", id="long"),
    ],
)
def test_refusals(expression, message):
    with pytest.raises(ToolError, match=message):
        calculator(expression)


expressions = st.recursive(
    st.integers(0, 10**6).map(str) | st.decimals(0, 99, places=2).map(str),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner),
        st.builds("({})**{}".format, inner, st.integers(-2, 2)),
        inner.map("-{}".format),
    ),
    max_leaves=8,
)


@fuzz
@given(expressions)
def test_agrees_with_python_on_fractions(expression):
    exact = ast.parse(re.sub(r"[0-9.]+", r"F('\g<0>')", expression), mode="eval")
    try:
        expected = eval(compile(exact, "", "eval"), {"F": Fraction})
    except ZeroDivisionError:
        with pytest.raises(ToolError, match="division by zero"):
            calculator(expression)
        return
    assume(len(str(expected)) <= 24)
    answer = calculator(expression).removesuffix(")").split()
    assert Fraction(answer[-1]) == expected
    assert float(answer[0]) == pytest.approx(expected, rel=1e-11)


WORDS = [
    *"+-*/%^!(),.09e²٣",
    "99999",
    "1e999",
    "1e-999",
    "pi",
    "sqrt(",
    "comb(",
    "round(",
    "log(",
    "lcm(",
    "floor(",
]
edges = st.sampled_from(["0", "-1", "0.5", "pi", "1e999", "1e-999", "(-1e999)", "exp(700)", "999"])
FORMS = [
    "{}^{}",
    "{}%{}",
    "{}//{}",
    "{}!*{}",
    "comb({},{})",
    "round({},{})",
    "log({},{})",
    "sqrt({})/tan({})",
]
extremes = st.recursive(
    edges, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=4
)


@fuzz
@given(st.lists(st.sampled_from(WORDS), max_size=12).map("".join) | extremes | st.text(max_size=20))
def test_any_text_gives_a_number_or_a_refusal(text):
    with contextlib.suppress(ToolError):
        Fraction(calculator(text).split()[0])
