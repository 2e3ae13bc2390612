import csv
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.data import limits
from fastrl.data.problems import read_problems

ROWS = [{"question": "José's 2+2, please?", "answer": "4"}, {"question": 'Say "€"\ntwice', "answer": "2.5"}]
EXPECTED = [(row["question"], row["answer"]) for row in ROWS]
USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def delimited(rows, delimiter=",", header=None):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


def pairs(problems):
    return [(problem.prompt, problem.columns["answer"]) for problem in problems]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_problems(tmp_path / name, **options)

    return write_and_read


SAVED_AS = {
    "plain.jsonl": jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "really_lines.json": jsonl(ROWS),
    "really_array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by_column.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {i: row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "joined.jsonl": "".join("\ufeff" + jsonl([row]) + "\n" for row in ROWS),
    "plain.csv": delimited(ROWS),
    "UPPER.CSV": delimited(ROWS),
    "tabs.tsv": delimited(ROWS, "\t"),
    "tabs.csv": delimited(ROWS, "\t"),
    "semicolons.csv": "sep=;\n" + delimited(ROWS, ";").replace("2.5", "2,5"),
    "header.csv": delimited(ROWS, header=[" Question", "ANSWER "]),
    "title.csv": 'Sums, "week" 3\n\n' + delimited(ROWS),
    "empty_rows.csv": "\n" + delimited(ROWS) + ",\n\n",
    "header_again.csv": delimited(ROWS[:1]) + delimited(ROWS[1:]),
    "crlf.csv": delimited(ROWS).replace("\n", "\r\n"),
    "cr.csv": delimited(ROWS).replace("\n", "\r"),
    "unicode_text.txt": delimited(ROWS, "\t").replace("\n", "\r\n").encode("utf-16"),
    "lines.txt": jsonl(ROWS),
    "title_above.csv": "Sums\n" + delimited(ROWS),
    "big_endian.csv": ("\ufeff" + delimited(ROWS)).encode("utf-16-be"),
    **{f"{e}.csv": delimited(ROWS).encode(e) for e in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]},
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    assert pairs(read(name, SAVED_AS[name])) == EXPECTED


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert pairs(read("a.csv", delimited(ROWS).encode("cp1252"))) == EXPECTED


def test_parquet_with_a_nested_answer(tmp_path):
    rows = [{"prompt": [USER], "reward_model": {"ground_truth": "7"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (problem,) = read_problems(tmp_path / "a.parquet")
    assert (problem.prompt, problem.columns["answer"], problem.source) == ([USER], "7", "a.parquet, row 1")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab1 ,;|\t\n\"'\\é\u2028", max_size=12), min_size=1, max_size=5))
def test_what_the_standard_writers_write_comes_back(tmp_path_factory, middles):
    rows = [{"prompt": f"<{middle}>", "answer": f"a{middle}z"} for middle in middles]
    folder = tmp_path_factory.mktemp("round_trip")
    for name, text in [("a.jsonl", jsonl(rows)), *((f"{ord(d)}.csv", delimited(rows, d)) for d in ",;\t")]:
        (folder / name).write_bytes(text.encode())
        assert pairs(read_problems(folder / name)) == [tuple(row.values()) for row in rows]


def test_sources_count_physical_lines(read):
    problems = read("a.csv", 'Title\nprompt\n"a\nb"\n\nc\n') + read("a.json", json.dumps(ROWS, indent=1))
    assert [p.source for p in problems] == [
        "a.csv, line 3",
        "a.csv, line 6",
        "a.json, line 2",
        "a.json, line 6",
    ]


def test_answer_wins_over_solution_and_every_row_has_every_column(read):
    rows = [{"problem": "p", "solution": "s", "Answer": 0}, {"problem": "q", "Answer": 2, "level": 5}]
    assert [problem.columns for problem in read("a.jsonl", jsonl(rows))] == [
        {"solution": "s", "Answer": 0, "level": None, "answer": 0},
        {"solution": None, "Answer": 2, "level": 5, "answer": 2},
    ]


def test_columns_by_request(read):
    text = "Title\na,b,answer,Gold\nx,y,1,2\n"
    assert pairs(read("a.csv", text, prompt_column="B, a", answer_column="gold")) == [("y\n\nx", "2")]
    with pytest.raises(ValueError, match="no column 'c' for --prompt-column; the columns are 'a', 'b'"):
        read("a.csv", text, prompt_column="a,c")


def test_a_body_stays_with_its_question(read):
    row = {"Question": "How many?", "Body": "Two cats.", "Answer": 2.0}
    assert pairs(read("a.jsonl", jsonl([row]))) == [("Two cats.\n\nHow many?", 2.0)]


def test_a_file_may_have_no_answers(read):
    assert read("a.csv", "prompt,answer,topic\nHi,,x\n")[0].columns == {"topic": "x"}


@pytest.mark.parametrize("serialise", [json.dumps, repr])
def test_the_last_reply_leaves_the_prompt(read, serialise):
    assert pairs(read("a.csv", delimited([{"messages": serialise([USER, REPLY])}]))) == [([USER], "Hello")]
    assert pairs(read("a.jsonl", jsonl([{"messages": [USER, REPLY]}]))) == [([USER], "Hello")]
    assert pairs(read("a.jsonl", jsonl([{"messages": [USER, REPLY], "answer": 1}]))) == [([USER], 1)]


def test_cells_that_only_look_special(read):
    assert pairs(read("a.tsv", 'prompt\tanswer\n"Hi" he said\tNone\n[1, 2] sum\tx\n')) == [
        ('"Hi" he said', "None"),
        ("[1, 2] sum", "x"),
    ]


def test_a_long_field_leaves_the_csv_module_as_it_was(read):
    limit = csv.field_size_limit()
    assert len(read("a.csv", "prompt\n" + "x" * 1_000_000)[0].prompt) == 1_000_000
    assert csv.field_size_limit() == limit


GOOD = '{"prompt": "p", "answer": 1}\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"prompt": "p",\n' + GOOD, "line 2: not valid JSON"),
    ("a.jsonl", GOOD + "[1]", "line 2: a row must be an object"),
    ("a.jsonl", GOOD + '{"prompt": " ", "answer": 1}', "line 2: the prompt is empty"),
    ("a.jsonl", GOOD + '{"prompt": {"a": 1}, "answer": 1}', "line 2: the prompt column 'prompt' must hold"),
    ("a.jsonl", GOOD + '{"prompt": "\\ud83d", "answer": 1}', "line 2: the prompt holds half a character"),
    ("a.jsonl", GOOD + '{"prompt": "p"}', "line 2: no answer in column 'answer'"),
    ("a.jsonl", GOOD + '{"prompt": "p", "answer": NaN}', "line 2: no answer"),
    ("a.jsonl", GOOD + '{"prompt": "p", "answer": "n/a"}', "line 2: no answer"),
    ("a.jsonl", GOOD + '{"prompt": "p", "prompt": "q"}', "line 2: the key 'prompt' appears twice"),
    ("a.jsonl", GOOD + '{"Prompt": "p"}', "'prompt', 'Prompt' could each be the prompt"),
    ("a.jsonl", GOOD + '{"x":' + "[" * 40 + "]" * 40 + "}", "line 2: nested more than 32"),
    ("a.jsonl", GOOD + '{"x":' + "[" * 200_000, "line 2: nested too deeply"),
    ("a.jsonl", jsonl({"prompt": "p", f"k{i}": 1} for i in range(999)), "line 256: more than 256 columns"),
    ("a.jsonl", jsonl([{"messages": [USER, {"from": "gpt"}]}]), "line 1: message 2 must look like"),
    ("a.jsonl", jsonl([{"messages": [{"role": "user"}]}]), "line 1: message 1 must have text"),
    ("a.jsonl", jsonl([{"messages": [REPLY]}]), "line 1: the prompt is empty"),
    ("a.json", "[\n" + GOOD, "line 2: the array has no closing ]"),
    ("a.csv", 'messages\n"[{""role"": "', "line 2: the chat messages are not valid JSON"),
    ("a.csv", "prompt,answer\np,1\n1,000 + 1,2\n", "line 3: 3 cells, but the header has 2"),
    ("a.csv", "prompt,answer\np\n", "line 2: 1 cells, but the header has 2"),
    ("a.csv", 'prompt,answer\n"p,1\nq,2\n', "line 2: broken quoting"),
    ("a.csv", "prompt,prompt\np,1\n", "line 1: the header names 'prompt' 2 times"),
    ("a.csv", "prompt;answer\np;1,250\n", "line 2: the answer 1,250 could be 1.250 or 1250"),
    ("a.tsv", "prompt\tanswer\np\t2,5\n", "line 2: the answer 2,5 could be 2.5 or the list 2, 5"),
    ("a.csv", "prompt\né\n".encode() + b"\xff\n", "line 3: not valid UTF-8"),
    ("a.csv", "prompt\nab\n".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
    ("a.csv", b"prompt\nf\x81r\n", "line 2: not valid UTF-8"),
    ("a.csv", "prompt,answer\np,1\nq,(3)\n", "line 3: the answer (3) could be -3 or 3"),
    ("a.csv", "prompt,answer\np,1\nq,2\nTotal,3\n", "line 4: this row is the spreadsheet's total"),
    ("a.csv", "", "has no data rows"),
    ("a.csv", "prompt;answer\np;1.200\n", "line 2: the answer 1.200 could be 1.200 or 1200"),
    ("a.csv", "prompt;answer\np;Bern\nq;2,5\n", "line 3: the answer 2,5 could be 2.5 or the list 2, 5"),
    ("a.csv", "prompt;answer\np;3.5\nq;2,5\n", "line 3: the answer 2,5 could be"),
    ("a.csv", "text,class\nhi,greeting\nwhere,question\nbye,greeting\n", "among 'text', 'class'"),
    ("a.csv", "text,class\nwhere,question\nbye,greeting\n", "among 'text', 'class'"),
    ("a.csv", "text\nhi\nquestion\nbye\n", "among 'text'"),
    ("a.tsv", 'prompt\tanswer\n"One\t1\nTwo\t2\nThree"\t3\n', 'line 2: a " opens a cell of 3 lines'),
    (
        "a.jsonl",
        jsonl([{"prompt": [USER, REPLY | {"role": "tutor"}]}]),
        "the last message has the role 'tutor'",
    ),
    ("a.csv", "messages\n\"[{'role': 'user'} ... {'role': 'user'}]\"", "NumPy left out a part"),
    ("a.csv", "sentence,score\np,1\n", "no prompt column among 'sentence', 'score'"),
    ("a.csv", "prompt\n", "has no data rows"),
    ("a.csv", b"PK\x03\x04", "is not text"),
    ("a.parquet", "prompt\np\n", "not a readable Parquet file"),
    ("a.xlsx", "", "unknown format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_fault_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=f"^{name}.*{re.escape(message)}"):
        read(name, content)


def test_an_absent_or_oversized_file(read, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no such file"):
        read_problems(tmp_path / "absent.csv")
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="holds 29 bytes and the limit is 10"):
        read("a.jsonl", GOOD)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("store_schema", [False, True])
def test_parquet_is_measured_as_it_unpacks(tmp_path, monkeypatch, nested, store_schema):
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["word " * 200])
    column = pyarrow.StructArray.from_arrays([repeated], ["text"]) if nested else repeated
    table = pyarrow.table({"prompt": ["p"] * 1000, "extra": column})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", store_schema=store_schema)
    monkeypatch.setattr(limits, "MAX_BYTES", 1_100_000)
    assert len(read_problems(tmp_path / "a.parquet")) == 1000
    monkeypatch.setattr(limits, "MAX_BYTES", 900_000)
    with pytest.raises(ValueError, match="the limit is 900,000"):
        read_problems(tmp_path / "a.parquet")


def test_decimal_commas_are_read_with_signs_units_and_thousands(read):
    written = ["2,5", "3,50 EUR", "\u22120,25", "1.200", "1.234,5", "12,5%", "1,5E-03", "7", "1,250"]
    meant = ["2.5", "3.50 EUR", "\u22120.25", "1200", "1234.5", "12.5%", "1.5E-03", "7", "1.250"]
    problems = read("a.csv", delimited([{"prompt": "p", "answer": answer} for answer in written], ";"))
    assert [problem.columns["answer"] for problem in problems] == meant


def test_among_formulas_a_comma_separates(read):
    rows = [{"prompt": "p", "answer": answer} for answer in ["1,2", r"\pi", "[1, 2]", "3.142"]]
    assert pairs(read("a.csv", delimited(rows))) == [tuple(row.values()) for row in rows]


def test_a_column_of_bracketed_numbers_is_ambiguous(read):
    with pytest.warns(UserWarning, match=r"line 2: the answer \[1, 2\] is read as one text"):
        read("a.csv", delimited([{"prompt": "p", "answer": [1, 2]}]))


def test_many_rows_keep_their_line_numbers(read):
    assert read("a.jsonl", GOOD * 40_000)[-1].source == "a.jsonl, line 40000"
