import pyarrow
import pyarrow.parquet
import pytest

from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.preferences import read_preferences
from fastrl.rewards.answers import as_messages
from fastrl.rewards.judges.base import Pair
from fastrl.rewards.judges.labels import LabelStore


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def share_gpt(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


def as_chats(example):
    return as_messages(example.prompt, "user"), [as_messages(a, "assistant") for a in example.answers]


def counts(examples):
    return {reason: [int(row.split()[-1]) for row in examples.rows(reason)] for reason in examples.noted}


YES, NO = chat("q", "yes")[1:], chat("q", "no")[1:]
SYSTEM = [{"role": "system", "content": "s"}]
SIMPLE_PAIRS = [
    {"prompt": "q", "chosen": "yes", "rejected": "no"},
    {"Question": "q", "response_j": "yes", "response_k": "no"},
    {"instruction": "q", "input": "", "chosen_response": "yes", "rejected_response": "no"},
    {"prompt": chat("q"), "chosen": "yes", "rejected": "no"},
    {"prompt": chat("q"), "chosen": YES, "rejected": NO},
    {"prompt": "q", "chosen": YES, "rejected": "no"},
    {"chosen": chat("q", "yes"), "rejected": chat("q", "no")},
    {"prompt": "q", "chosen": chat("q", "yes"), "rejected": chat("q", "no"), "messages": chat("q", "yes")},
    {"prompt": chat("q"), "chosen": chat("q", "yes"), "rejected": chat("q", "no")},
    {"conversations": share_gpt("q"), "chosen": share_gpt("", "yes")[1], "rejected": share_gpt("", "no")[1]},
    {"chosen": "\n\nHuman: q\n\nAssistant: yes", "rejected": "\n\nHuman: q\n\nAssistant: no"},
    {"chosen": "Human: q\nAssistant: yes", "rejected": "Human: q\nAssistant: no"},
    {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": "yes", "rejected": "no"},
    {"prompt": "q", "response_a": "no", "response_b": "yes", "winner": "model_b"},
    {"prompt": "q", "response_0": "yes", "response_1": "no", "better_response_id": 0},
    {"prompt": "q", "ranking": ["yes", "no"]},
    {"prompt": "q", "responses": ["no", "yes"], "scores": ["2,25", "2,5"]},
    {"prompt": "q", "responses": ["no", "yes"], "scores": [-1, 2.5]},
    {"prompt": "q", "responses": ["no", "yes"], "ranks": [2, 1]},
    {"prompt": "q", "answers": [{"answer": "no", "rank": 2}, {"answer": "yes", "rank": 1}]},
    {"prompt": "q", "completions": [{"response": "no", "score": 1}, {"response": "yes", "score": 7}]},
]


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def save(request, write):
    def save(rows):
        name = f"data.{request.param}"
        if request.param == "jsonl":
            write(rows)
        elif request.param == "csv":
            pytest.importorskip("pandas").DataFrame(rows).to_csv(name, index=False)
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
        return name

    return save


def test_every_spelling_of_a_pair_reads_the_same(save):
    for row in SIMPLE_PAIRS:
        examples = read_preferences(save([row, row]))
        assert [as_chats(example) for example in examples.kept] == [(chat("q"), [YES, NO])] * 2, row
        assert examples.kept[0].pairs() == [(0, 1)]


def test_every_spelling_of_a_demonstration_reads_the_same(save):
    for row in [
        {"prompt": "q", "completion": "yes"},
        {"instruction": "q", "input": None, "output": "yes", "text": "### Instruction: q ### Response: yes"},
        {"prompt": chat("q"), "completion": YES},
        {"prompt": "q", "messages": chat("q", "yes")},
        {"messages": chat("q", "yes"), "answer": 42},
        {"messages": chat("q"), "response": "yes"},
        {"conversations": share_gpt("q", "yes")},
        {"text": "\n\nHuman: q\n\nAssistant: yes"},
        {"chosen": chat("q", "yes"), "rejected": chat("q", "no")},
    ]:
        examples = read_demonstrations(save([row, row]))
        assert [as_chats(example) for example in examples.kept] == [(chat("q"), [YES])] * 2, row


def test_earlier_turns_and_system_prompts_join_the_prompt(write):
    opening = "\n\nHuman: a\n\nAssistant: b\n\nHuman: q\n\nAssistant:"
    for row in [
        {"system": "s", "chosen": f"{opening} yes", "rejected": f"{opening} no"},
        {"system": "s", "history": [["a", "b"]], "question": "q", "chosen": "yes", "rejected": "no"},
        {"prompt": SYSTEM + chat("a", "b", "q"), "chosen": chat("q", "yes"), "rejected": chat("q", "no")},
        {
            "prompt": "q",
            "chosen": SYSTEM + chat("a", "b", "q", "yes"),
            "rejected": SYSTEM + chat("a", "b", "q", "no"),
        },
    ]:
        (example,) = read_preferences(write([row])).kept
        assert as_chats(example) == (SYSTEM + chat("a", "b", "q"), [YES, NO]), row


def test_plain_texts_part_between_words(write):
    rows = [{"chosen": "It is blue.", "rejected": "It is black."}, {"chosen": "Good", "rejected": "Gone"}]
    examples = read_preferences(write(rows))
    assert [(e.prompt, e.answers) for e in examples.kept] == [
        ("It is", [" blue.", " black."]),
        ("", ["Good", "Gone"]),
    ]
    assert examples.running_text


def test_rankings_keep_their_ties_and_account_for_what_they_lose(write):
    cases = [("abc", [1, 3, 1]), ("ab", [2, 2]), ("a", [1]), ("aab ", [3, 2, 1, 0]), ("aa", [1, 0]), ("", [])]
    examples = read_preferences(write({"prompt": "q", "answers": [*a], "scores": s} for a, s in cases))
    assert [(e.answers, e.pairs()) for e in examples.kept] == [
        ([*"bac"], [(0, 1), (0, 2)]),
        ([*"ab"], [(0, 1)]),
    ]
    assert counts(examples) == {
        "tie": [2],
        "one_answer": [3],
        "fewer_answers": [4],
        "identical": [5],
        "empty": [6],
    }


def test_scored_rows_are_gathered_by_prompt(save):
    rows = [("p", "a", 1), ("q", "b", 5), ("p", "c", 2), ("q", "d", 0)]
    examples = read_preferences(save([{"prompt": p, "response": r, "rating": s} for p, r, s in rows]))
    assert [(e.prompt, e.answers) for e in examples.kept] == [("p", ["c", "a"]), ("q", ["b", "d"])]


def test_a_judges_ties_and_skips_are_not_wins(tmp_path):
    store, odd = LabelStore(tmp_path / "labels.jsonl"), '[{"role": oops'
    for index, probability in enumerate([0.9, 0.5, None, 0.0]):
        store.add("person", Pair(f"Human: {index}\nAssistant:", odd, "b"), probability)
    examples = read_preferences(store.path)
    assert [e.answers for e in examples.kept] == [[odd, "b"], ["b", odd]]
    assert examples.kept[0].prompt == "Human: 0\nAssistant:"
    assert counts(examples) == {"tie": [2], "skipped": [3]}


def test_conversations_with_nothing_to_learn_are_counted(write):
    chats = [chat("q", "yes"), chat("q"), chat("q", " "), [], YES, None, YES + chat("q", "no")]
    examples = read_demonstrations(write({"id": 1, "messages": messages} for messages in chats))
    assert counts(examples) == {"empty": [2, 3, 4, 5, 6]}
    assert as_chats(examples.kept[1]) == (YES + chat("q"), [NO])


def test_columns_can_be_named(write):
    name = write([{"title": "t", "body": "b", "good": "yes", "bad": "no"}])
    (pair,) = read_preferences(
        name, prompt_column="title,body", chosen_column="good", rejected_column="bad"
    ).kept
    (shown,) = read_demonstrations(name, prompt_column="title", answer_column="bad").kept
    assert (pair.prompt, pair.answers, shown.prompt, shown.answers) == ("t\n\nb", ["yes", "no"], "t", ["no"])


@pytest.mark.parametrize(
    ("read", "row", "cause"),
    [
        (read_preferences, {"prompt": "q", "good": "a"}, "--chosen-column"),
        (
            read_preferences,
            {"prompt": "q", "chosen": [1], "rejected": "b"},
            "line 1: message 1 must look like",
        ),
        (read_preferences, {"prompt": "q", "answers": ["a", "b"], "scores": [1]}, "2 answers, but 1 values"),
        (read_preferences, {"prompt": "q", "answers": ["a"], "scores": ["high"]}, "must be a number"),
        (
            read_preferences,
            {"prompt": "q", "answers": [{"text": "a", "stars": 1}]},
            "expected an answer like",
        ),
        (read_preferences, {"prompt": "q", "ranking": [*map(str, range(300))]}, "more than 256 answers"),
        (read_preferences, {"answer_a": "a", "answer_b": "b", "label": 1}, "must be a, b or tie"),
        (read_demonstrations, {"text": "plain"}, "line 1: there is neither"),
        (read_demonstrations, {"prompt": "q", "reply_text": "a"}, "--answer-column"),
    ],
)
def test_faults_are_explained(read, row, cause, write):
    with pytest.raises(ValueError, match=rf"^data\.jsonl.*{cause}"):
        read(write([row, row]))
