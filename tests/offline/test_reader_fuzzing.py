"""Whatever a file holds, a reader gives its result or a ValueError that names the file."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.envs.data.demonstrations import read_demonstrations
from fastrl.envs.data.preferences import read_preferences
from fastrl.envs.data.problems import read_problems

pytestmark = pytest.mark.filterwarnings("ignore:.*Windows-1252")
fuzzing = settings(max_examples=80)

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
keys = st.sampled_from(["role", "content", "from", "value", "text", "score", "Score", "tool_calls", "0"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)
roles = st.sampled_from(["user", "assistant", "system"])
chats = st.lists(st.fixed_dictionaries({"role": roles, "content": text}), max_size=3)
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
