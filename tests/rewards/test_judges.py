import asyncio
import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.rewards import (
    FunctionJudge,
    LabelStore,
    Pair,
    Remembering,
    RewardError,
    RewardJudge,
    load_judge,
    preference_reward,
)
from fastrl.rewards.loading import load_reward

PAIRS = [Pair("p", "a", "bbb"), Pair("p", "né\u2028e\ud800", "c"), Pair("q", "a", "bbb")]
SHARES = [0.25, 5 / 6, 0.25]


def share(prompt, a, b):
    return len(a) / (len(a) + len(b))


class Counting:
    def __init__(self, source="counting"):
        self.source, self.asked = source, []

    def compare(self, pairs):
        self.asked += pairs
        return [None if "?" in pair.a + pair.b else share(pair.prompt, pair.a, pair.b) for pair in pairs]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new/labels.jsonl"


def test_importing_rewards_loads_no_model_library():
    code = "import sys, fastrl.rewards; sys.exit('transformers' in sys.modules or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_async_calls_overlap():
    together = asyncio.Barrier(3)

    async def judge(prompt, a, b):
        await asyncio.wait_for(together.wait(), 60)
        return share(prompt, a, b)

    assert FunctionJudge(judge).compare(PAIRS) == FunctionJudge(share).compare(PAIRS) == SHARES


@pytest.mark.parametrize("value", [1.5, -1, math.nan, "0.5", [1]])
def test_only_probabilities_are_labels(value):
    with pytest.raises(RewardError, match="not a probability"):
        FunctionJudge(lambda prompt, a, b: value).compare(PAIRS)


def test_labels_given_before_a_failure_are_kept(path):
    def judge(prompt, a, b):
        return {"p": 1}[prompt]

    with pytest.raises(RewardError, match="raised KeyError: 'q', on 'a' against 'bbb'"):
        Remembering(FunctionJudge(judge), path).compare(PAIRS)
    assert len(LabelStore(path)) == 2


def test_a_reward_function_judges():
    async def length(completions):
        return [None if text == "?" else len(text) for text in completions]

    pairs = [*PAIRS[:2], Pair("p", "x", "y"), Pair("p", "x", "?")]
    assert RewardJudge(length).compare(pairs) == [0, 1, 0.5, None]
    soft = RewardJudge(length, bradley_terry=True).compare([PAIRS[0], Pair("p", "", "x" * 9999)])
    assert soft == pytest.approx([1 / (1 + math.exp(2)), 0])
    chat = [{"role": "user", "content": "1+1"}]
    assert load_judge("reward:math").compare([Pair(chat, "3", "2", {"answer": "2"})]) == [0]
    with pytest.raises(RewardError, match="needs 'answer'"):
        load_judge("reward:math").compare(PAIRS)
    with pytest.raises(RewardError, match="not 6 finite rewards"):
        RewardJudge(lambda completions: [math.nan] * 6).compare(PAIRS)


_TEXT = st.sampled_from(["a", "b", "cc", "ddd", "?"])


@given(st.lists(st.lists(st.builds(Pair, st.sampled_from("pq"), _TEXT, _TEXT, st.just({}))), max_size=4))
def test_no_pair_is_asked_twice_across_orders_batches_and_restarts(tmp_path_factory, batches):
    path, inner, queries = tmp_path_factory.mktemp("labels") / "labels.jsonl", Counting(), 0
    for batch in batches:
        judge = Remembering(inner, path)
        expected = [
            0.5 if p.a == p.b else label for p, label in zip(batch, Counting().compare(batch), strict=True)
        ]
        assert judge.compare(batch) == pytest.approx(expected)
        queries += judge.queries
    distinct = {(p.prompt, frozenset([p.a, p.b])) for batch in batches for p in batch if p.a != p.b}
    assert len(inner.asked) == queries == len(distinct) == LabelStore(path).count("counting")


def test_records_and_sources(path):
    first, twin, other = (Remembering(Counting(source), path) for source in ["one", "one", "two"])
    for judge in first, twin, other:
        assert judge.compare(PAIRS) == pytest.approx(SHARES)
    assert (first.queries, twin.queries, other.queries) == (3, 0, 3)
    as_chat = Pair([{"role": "user", "content": "p"}], [{"content": "bbb", "role": "assistant"}], "a")
    assert (first.compare([as_chat]), first.queries) == ([0.75], 3)
    assert json.loads(path.read_bytes().split(b"\n")[0]) == {
        "version": 1,
        "source": "one",
        "prompt": "p",
        "chosen": "bbb",
        "rejected": "a",
        "probability": 0.75,
    }


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_a_file_cut_at_any_byte_is_completed(path):
    Remembering(Counting(), path).compare(PAIRS[:2])
    whole = path.read_bytes()
    for size in [*range(12), *range(whole.index(b"\n") - 1, len(whole))]:
        path.write_bytes(whole[:size])
        judge = Remembering(Counting(), path)
        judge.compare(PAIRS[:2])
        assert judge.queries == 2 - whole[: size + 1].count(b"\n")
        assert path.read_bytes() == whole


def test_a_file_saved_on_windows(path):
    Remembering(Counting(), path).compare(PAIRS)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert [LabelStore(path).get("counting", pair) for pair in PAIRS] == pytest.approx(SHARES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "line 1 is not a label"),
        ('\n{"version": 2}\n', "line 2 is not a label: it has version 2"),
        ('{"prompt": "p"}', "it has no 'version'"),
        ('{"version": 1, "sour\n', "line 1 is not a label"),
        ("[" * 100_000, "line 1 is not a label"),
    ],
    ids=range(5),
)
def test_another_file_is_refused_and_left_alone(tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=message):
        LabelStore(tmp_path / "file")
    assert (tmp_path / "file").read_text() == content


def test_preference_reward_is_the_mean_win_within_a_group():
    inner = Counting()
    texts, groups = ["a", "a", "bbb", "bbb", "a", "alone", "a", "?"], [7, 1, 7, 1, 1, 2, 3, 3]
    rewards = preference_reward(inner)(prompts=list(map(str, groups)), completions=texts, groups=groups)
    assert rewards == [0.25, 0.375, 0.75, 0.75, 0.375, None, None, None]
    assert len(inner.asked) == 3
    by_math = preference_reward(load_judge("reward:math"))
    assert by_math(prompts=["p"] * 2, completions=["1", "2"], groups=[0, 0], answer=["2"] * 2) == [0, 1]


def test_specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "classifier.py").write_text(
        "def longer(prompt, a, b): return len(a) > len(b)\n"
        "def length(completions): return list(map(len, completions))\n"
        "class Own:\n source = 'own'\n def compare(self, pairs): return [0, 1, 0]\n"
        "own = Own()"
    )
    for spec in ["classifier.py:longer", "reward:classifier.py:length", "classifier.py:own"]:
        assert load_judge(spec, labels="labels.jsonl").compare(PAIRS) == [0, 1, 0]
    assert len(LabelStore("labels.jsonl")) == 9
    assert load_reward("classifier:length")(["ab"]) == [2]  # a module of the user's, not a model
    del sys.modules["classifier"]
    assert load_judge("person:ada").source == "person:ada"
    for spec, message in [
        ("human", 'expected "file.py:function"'),
        ("classifier.py:length", 'put "reward:" before'),
        ("classifier.py:Own", "is a class"),
        ("model:", "must follow the colon"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_judge(spec)
