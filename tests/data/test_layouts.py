"""Each layout, through each exporter, reads like the clean rows."""

import json

import pytest

from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.preferences import read_preferences
from fastrl.data.problems import read_problems

pytestmark = pytest.mark.filterwarnings("error:fastrl")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def schema(name, argument):
    return {"name": name, "parameters": {"type": "object", "properties": {argument: {"type": "string"}}}}


def wrapped(function):
    return {"type": "function", "function": function}


def whole(example):
    return [*example.prompt, *example.answers[0]]


ASK, REPLY = said("user", "It's 6 * 7?"), said("assistant", 'It is "42".')
SKY, ROOT = schema("sky", "town"), schema("root", "n")
CALLS = [call("sky", town="Bern"), call("root", n=[9, 16])]
WITH_TOOLS = [[ASK, said("assistant", "", tool_calls=[one]), said("tool", "42"), REPLY] for one in CALLS]


@pytest.fixture(params=["list", "dataset", "saved", "parquet", "json", "datasets csv", "pandas csv"])
def export(request, datasets):
    def export(rows):
        dataset = datasets.Dataset.from_list(rows)
        match request.param:
            case "list" | "dataset":
                return rows if request.param == "list" else dataset
            case "saved":
                dataset.save_to_disk(name := f"saved-{dataset._fingerprint}")
            case "pandas csv":
                pytest.importorskip("pandas").DataFrame(rows).to_csv(name := "a.csv", index=False)
            case kind:
                getattr(dataset, f"to_{kind.split()[-1]}")(name := f"a.{kind.split()[-1]}")
        return name

    return export


def test_calls_and_tools_keep_only_their_own_arguments(export):
    rows = [
        {"messages": chat, "tools": [wrapped(t)]} for chat, t in zip(WITH_TOOLS, [SKY, ROOT], strict=True)
    ]
    data = export(rows)
    assert [{"messages": whole(e), "tools": e.tools} for e in read_demonstrations(data).kept] == rows
    assert [(p.prompt, p.tools) for p in read_problems(data)] == [([ASK], row["tools"]) for row in rows]


def test_lists_of_answers_scores_and_turns(export):
    row = {
        "prompt": "q",
        "history": [["a", "b"]],
        "responses": ["it's", "x\ny", "z"],
        "scores": [-1.0, 2.5, 1.0],
    }
    (example,) = read_preferences(export([row])).kept
    assert example.prompt == [said("user", "a"), said("assistant", "b"), said("user", "q")]
    assert (example.answers, example.scores) == (["x\ny", "z", "it's"], [2.5, 1.0, -1.0])
    assert read_problems(export([{"prompt": "q", "answer": ["a", "b c"]}]))[0].columns["answer"] == [
        "a",
        "b c",
    ]


@pytest.mark.parametrize(
    "truths",
    [
        ["7", "2,5"],
        [7, 8],
        [["a", "b"], ["c"]],
        [{"target": ["Bern"]}, {"target": ["24"], "numbers": [4, 6]}],
    ],
)
def test_each_shape_of_verls_ground_truth(export, truths):
    rows = [{"prompt": [ASK], "answer": None, "reward_model": {"ground_truth": truth}} for truth in truths]
    assert [(p.prompt, p.columns["answer"]) for p in read_problems(export(rows))] == [
        ([ASK], t) for t in truths
    ]


def test_a_merged_file_has_each_rows_answer_in_its_own_place():
    rows = [{"prompt": "p", "answer": "1"}, {"prompt": "q", "reward_model": {"ground_truth": "2"}}]
    assert [problem.columns["answer"] for problem in read_problems(rows)] == ["1", "2"]


def test_a_null_that_the_author_wrote_stays():
    chat = [ASK, said("assistant", "", tool_calls=[call("sky", town="Bern", unit=None)])]
    tools = [wrapped(SKY | {"default": None})]
    (example,) = read_demonstrations([{"messages": chat, "tools": tools}]).kept
    assert (whole(example), example.tools) == (chat, tools)


def share_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


BARE_CALL = CALLS[0]["function"]
SHARED = share_gpt(
    ("human", ASK["content"]),
    ("function_call", json.dumps(BARE_CALL)),
    ("observation", "42"),
    ("gpt", REPLY["content"]),
)
SPELLINGS = [
    {"conversations": SHARED, "tools": json.dumps([SKY])},
    {"conversations": {key: [turn[key] for turn in SHARED] for key in ("from", "value")}, "tools": [SKY]},
    {"conversations": [json.dumps(turn) for turn in SHARED], "tools": [json.dumps(SKY)]},
    {
        "messages": [ASK, said("assistant", None, function_call=BARE_CALL), said("function", 42), REPLY],
        "functions": [SKY],
    },
    {
        "messages": [
            said("Human", [{"type": "text", "text": ASK["content"]}]),
            said("ai", "", tool_calls=[{"name": "sky", "args": {"town": "Bern"}}]),
            said("ipython", "42"),
            {"role": "model", "parts": [{"text": REPLY["content"]}], "tool_calls": []},
        ],
        "tools": [{"type": "function", **SKY, "parameters": json.dumps(SKY["parameters"])}],
    },
]


@pytest.mark.parametrize("row", SPELLINGS)
def test_every_spelling_of_a_conversation_with_tools(row):
    (example,) = read_demonstrations([row]).kept
    assert (whole(example), example.tools) == (WITH_TOOLS[0], [wrapped(SKY)])


def test_words_and_the_calls_after_them_are_one_turn():
    calls = [("function_call", json.dumps(one["function"])) for one in CALLS]
    (example,) = read_demonstrations(
        [{"conversations": share_gpt(("human", "q"), ("gpt", "Wait."), *calls)}]
    ).kept
    assert example.answers == [[said("assistant", "Wait.", tool_calls=CALLS)]]


def test_every_spelling_of_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "42"}]
    replies = [
        said("assistant", "42", **{key: "Hm."}) for key in ("reasoning_content", "reasoning", "thinking")
    ]
    replies += [said("assistant", parts), {"from": "gpt", "value": "42", "reasoning_content": "Hm."}]
    examples = read_demonstrations([{"messages": [ASK, reply]} for reply in replies])
    assert [example.answers for example in examples.kept] == [[replies[:1]]] * 5


def test_openais_preferences():
    no = said("assistant", "No")
    row = {
        "input": {"messages": [ASK], "tools": [SKY]},
        "preferred_output": [REPLY],
        "non_preferred_output": [no],
    }
    (example,) = read_preferences([row]).kept
    assert (example.prompt, example.answers, example.tools) == ([ASK], [[REPLY], [no]], [wrapped(SKY)])


@pytest.mark.parametrize(
    "prompt",
    [
        *([ASK, said(role, "42")] for role in ("model", "ai", "gpt", "Assistant:")),
        [ASK, said("assistant", "42"), said("assistant", "So 42.")],
        [ASK, REPLY, said("user", " ")],
        [ASK, REPLY, said("system", "Be kind.")],
        [ASK, said("assistant", "42 it is:")],
        WITH_TOOLS[0],
        json.dumps([{"name": None, **ASK}, REPLY]),
        repr(share_gpt(("user", ASK["content"]), ("assistant", "42"))),
        {"messages": [ASK, REPLY]},
    ],
)
def test_an_answer_never_stays_in_the_prompt(prompt):
    assert read_problems([{"prompt": prompt, "answer": 42}])[0].prompt == [ASK]


def test_nor_does_it_stay_in_a_transcript_or_a_joined_column():
    (problem,) = read_problems([{"prompt": "Human: 6 * 7?\n\nAssistant: 42"}])
    assert (problem.prompt, problem.columns) == ("Human: 6 * 7?\n\nAssistant:", {"answer": "42"})
    assert read_problems([{"instruction": "Add.", "input": "42"}], answer_column="input")[0].prompt == "Add."


def test_nor_in_the_reasoning_of_a_begun_turn():
    begun = said("assistant", "Answer:", reasoning_content="It is 42.")
    with pytest.warns(UserWarning, match="is cut from the prompt"):
        assert read_problems([{"messages": [ASK, begun], "answer": 42}])[0].prompt == [ASK]


@pytest.mark.parametrize("form", ["User: {}\nAssistant: {}", "### Instruction:\n{}\n\n### Response:\n{}"])
def test_texts_that_all_end_with_their_answer_are_named(form):
    rows = [{"prompt": form.format(f"{n} * 7?", n * 7), "answer": n * 7} for n in (5, 6)]
    with pytest.warns(UserWarning, match="each prompt ends with a reply that holds the row's answer"):
        read_problems(rows)
    read_problems([row | {"prompt": row["prompt"] + "\n" + form.format("And again?", "")} for row in rows])


@pytest.mark.parametrize(
    ("read", "name", "cell"),
    [
        (read_problems, "choices", ["Rome", "Bern"]),
        (read_problems, "chat_template_kwargs", {"enable_thinking": False}),
        (read_demonstrations, "reasoning", "Not Rome"),
        (read_preferences, "images", ["map.png"]),
    ],
)
def test_a_column_that_the_model_would_miss_is_named(read, name, cell):
    row = {"prompt": "Which town?", "answer": "B", "chosen": "B", "rejected": "A"}
    with pytest.warns(UserWarning, match=f"line 2: the model is not shown the column '{name}'"):
        read([row | {name: None}, row | {name: cell}])
    read([row | {name: cell, "prompt": f"Which town?\n{cell}"}])


def test_comments_above_a_file_of_one_column(tmp_path):
    (tmp_path / "data.csv").write_text("# Exported today\n# From the shop\nprompt\nHi\n")
    assert [problem.prompt for problem in read_problems(tmp_path / "data.csv")] == ["Hi"]


def test_what_the_model_is_to_continue_stays():
    for prompt in [
        [ASK, said("assistant", "Step one:")],
        [ASK, said("assistant", "Let me see.\n<think>")],
        [ASK, said("assistant", "Well", prefix=True)],
        WITH_TOOLS[0][:3],
        "Human: 6 * 7?\nAssistant: Let us think.",
    ]:
        assert read_problems([{"prompt": prompt, "answer": 42}])[0].prompt == prompt
    with pytest.warns(UserWarning, match='line 1: the last assistant message is cut.*"prefix": true'):
        assert read_problems([{"prompt": [ASK, said("assistant", "Forty-two")], "answer": 42}])[0].prompt == [
            ASK
        ]


def test_a_problem_has_the_context_that_a_demonstration_has():
    row = {"system": "In Dutch.", "question": "q", "answer": "7"}
    (problem,) = read_problems([row])
    assert (problem.prompt, problem.system, problem.columns["system"]) == ("q", "In Dutch.", "In Dutch.")
    row["history"] = [["a", "b"]]
    assert read_demonstrations([row]).kept[0].prompt == [
        said("system", "In Dutch."),
        *read_problems([row])[0].prompt,
    ]


def test_a_column_that_only_has_the_name_is_left_to_the_reward():
    with pytest.warns(UserWarning, match="not shown the column 'history'"):
        (problem,) = read_problems([{"prompt": "q", "history": "Two years of headaches."}])
    assert (problem.prompt, problem.columns) == ("q", {"history": "Two years of headaches."})


@pytest.mark.parametrize(
    ("name", "kind"),
    [("label", bool), ("label", int), ("kto_tag", bool), ("weight", float), ("weight", "{:.2E}".format)],
)
def test_marked_rows_are_left_out(write, name, kind):
    rows = [
        {"prompt": "q", "completion": text, name: kind(good)} for good, text in enumerate(["rude", "fine"])
    ]
    with open("a.csv", "w") as file:
        print(*(",".join(map(str, line)) for line in [rows[0], *map(dict.values, rows)]), sep="\n", file=file)
    for data in (write(rows), "a.csv"):
        examples = read_demonstrations(data)
        assert ([e.answers for e in examples.kept], len(examples.rows("marked"))) == ([["fine"]], 1)


def test_text_in_a_column_of_messages_is_named():
    with pytest.raises(ValueError, match="line 2: the column 'messages' must hold messages, not 'Hi'"):
        read_demonstrations([{"messages": [ASK, REPLY]}, {"messages": "Hi"}])


def test_a_label_that_is_a_class_marks_nothing():
    rows = [{"question": "q", "answer": "no", "label": False}]
    with pytest.warns(UserWarning, match="label is taken for a class"):
        assert len(read_demonstrations(rows).kept) == 1
    assert read_demonstrations(rows, answer_column="label").kept[0].answers == ["False"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}])
def test_marked_turns_are_only_context(mark):
    chats = [
        [ASK, REPLY | mark, ASK, REPLY],
        [ASK, REPLY | mark],
        [ASK, {"from": "gpt", "value": "a"} | mark],
    ]
    examples = read_demonstrations([{"messages": chat} for chat in chats])
    assert [whole(example) for example in examples.kept] == [[ASK, REPLY | {"weight": 0}, ASK, REPLY]]
    assert len(examples.rows("marked")) == 2


def test_scores_follow_their_columns_decimal_mark(write):
    def ranked(*scores):
        with open("a.csv", "w") as file:
            print("prompt;response;score", *(f"q;{i};{s}" for i, s in enumerate(scores)), sep="\n", file=file)
        return read_preferences("a.csv").kept[0].scores

    assert ranked("1.200", "4,5", "\u22121,250") == [1200, 4.5, -1.25]
    assert ranked("1.200", "4.5", "1,200.5") == [1200.5, 4.5, 1.2]
    with pytest.raises(ValueError, match=r"line 2: the score 1\.200 could be 1\.200 or 1200"):
        ranked("1.200", "4")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (REPLY | {"weight": 0.5}, "has the weight 0.5"),
        (said("assistant", [{"type": "image_url", "image_url": "a.png"}]), "must have text.*image_url"),
        (said("assistant", "", tool_calls=[{"arguments": {}}]), "a tool call must have a name"),
        (said("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}]), "arguments are not valid JSON"),
        (said("assistant", "", tool_calls=[{"name": "f", "arguments": [1]}]), "must be an object"),
        (said("user", "", tool_calls=CALLS), "has tool calls, but its role is 'user'"),
    ],
)
def test_a_message_that_cannot_be_learnt_is_named(reply, cause):
    with pytest.raises(ValueError, match=f"line 1: message 2.*{cause}"):
        read_demonstrations([{"messages": [ASK, reply]}])
