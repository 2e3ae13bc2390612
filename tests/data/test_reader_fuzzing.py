"""Whatever a file holds, a reader gives its result or a ValueError that names the file."""

import csv
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.literals import parse_literal
from fastrl.data.preferences import read_preferences
from fastrl.data.problems import read_problems

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
fuzzing = settings(max_examples=80, derandomize=True)

LAYOUTS = [
    "prompt chosen rejected system history tools",
    "chosen rejected",
    "prompt answers scores",
    "prompt ranking",
    "prompt response score",
    "question response_a response_b winner",
    "version source prompt chosen rejected probability",
    "messages",
    "instruction input output",
    "prompt answer reward_model",
    "text",
    "prompt completion label weight",
    "prompt answer system history functions",
    "input preferred_output non_preferred_output",
]
WORDS = [
    "",
    " ",
    "a",
    "b",
    "1",
    "2,5",
    "tie",
    "user",
    "assistant",
    "gpt",
    "\ud800",
    "\0",
    '"',
    "[",
    "[{'role'",
]
text = st.sampled_from(
    [*WORDS, "Human: a\nAssistant: b", "Human:\nAssistant:", "[{'role': {1}}]", "['a', 1j]"]
)
scalars = text | st.sampled_from([None, True, 0, 1, 0.5, 10**400, float("nan"), float("inf")])
KEYS = "role content from value text score tool_calls name arguments function type weight"
keys = st.sampled_from(
    [*KEYS.split(), "Score", "0", "ground_truth", "reasoning", "parts", "messages", "tools"]
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)
roles = st.sampled_from(["user", "assistant", "system", "tool", "function_call", "tutor"])
extras = dict.fromkeys(["tool_calls", "function_call", "weight", "reasoning_content", "prefix"], values)
chats = st.lists(
    st.fixed_dictionaries({"role": roles, "content": text})
    | st.fixed_dictionaries({"role": roles, "content": values}, optional=extras),
    max_size=3,
)
cells = st.one_of(text, scalars, chats, values, chats.map(repr))
tables = st.sampled_from(LAYOUTS).flatmap(
    lambda names: st.lists(st.fixed_dictionaries(dict.fromkeys(names.split(), cells)), min_size=1, max_size=2)
)


def as_bytes(rows, suffix):
    if suffix == "jsonl":
        return "\n".join(map(json.dumps, rows)).encode()
    as_text = [
        {name: str(cell).encode(errors="replace").decode() for name, cell in row.items()} for row in rows
    ]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_text), file := io.BytesIO())
        return file.getvalue()
    writer = csv.DictWriter(lines := io.StringIO(), rows[0], delimiter="," if suffix == "csv" else "\t")
    writer.writeheader()
    writer.writerows(as_text)
    return lines.getvalue().encode()


def check(folder, suffix, content):
    (path := folder / f"fuzzed.{suffix}").write_bytes(content)
    for read in (read_problems, read_demonstrations, read_preferences):
        try:
            result = read(path)
        except ValueError as error:
            if path.name not in str(error):
                raise
        else:
            assert result if read is read_problems else result.kept or result.noted


@fuzzing
@given(tables)
def test_any_values_in_the_known_columns(tmp_path, rows):
    for suffix in ("jsonl", "csv"):
        check(tmp_path, suffix, as_bytes(rows, suffix))


@fuzzing
@given(st.randoms(use_true_random=True), st.sampled_from(["jsonl", "csv", "tsv", "parquet"]))
def test_damaged_files(tmp_path, random, suffix):
    chat = [{"role": "user", "content": "é"}, {"role": "assistant", "content": "b"}]
    clean = as_bytes([{"prompt": chat[:1], "chosen": chat, "rejected": "c", "answer": 1}] * 2, suffix)
    for _ in range(5):
        at = random.randrange(len(clean))
        new = random.choice([b"", random.randbytes(1), b"\xff\xfe", b'"', b"\n", b"[" * 2000, b"9" * 5000])
        check(tmp_path, suffix, clean[:at] + new + clean[at + random.choice([0, len(new), 9, len(clean)]) :])


printable = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


def as_arrays(value):
    """As pandas holds what it gets from Arrow."""
    if isinstance(value, list):
        array = np.empty(len(value), dtype=object)
        for index, item in enumerate(value):
            array[index] = as_arrays(item)
        return array
    return {key: as_arrays(item) for key, item in value.items()} if isinstance(value, dict) else value


@fuzzing
@given(st.lists(printable, max_size=4))
def test_what_json_python_and_numpy_print_is_read_back(value):
    for printed in (json.dumps(value), repr(value), str(as_arrays(value)), repr(as_arrays(value))):
        assert parse_literal("cell", printed, "the values") == value, printed


@fuzzing
@given(st.lists(st.sampled_from([*"[]{}(),:'\"\\ 1x\n\0", "array(", "dtype=", "...", "None", "\\N"])))
def test_any_text_is_a_literal_or_is_refused(pieces):
    for repeats in (1, 500):
        try:
            value = parse_literal("cell", "".join(pieces) * repeats, "the values")
        except ValueError as error:
            if not str(error).startswith("cell: "):
                raise
        else:
            assert parse_literal("cell", repr(value), "the values") == value
