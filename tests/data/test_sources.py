"""Rows from Python, saved data sets and names with a split read like the file with the same rows."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from fastrl.data import limits
from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.inline import as_data, keep, recall
from fastrl.data.preferences import read_preferences
from fastrl.data.problems import read_problems
from fastrl.envs import make

ROWS = [{"question": f"{n} + {n}?\u2028é", "answer": 2 * n, "tags": ["sum"]} for n in range(4)]


def rows_of(data):
    return [{"question": problem.prompt, **problem.columns} for problem in read_problems(data)]


def test_every_reader_takes_a_list_of_dicts():
    assert rows_of(ROWS) == rows_of(iter(ROWS)) == ROWS
    assert rows_of([{"question": "q", "answer": np.int64(3), "tags": np.array(["a"])}])[0]["tags"] == ["a"]
    assert read_demonstrations(ROWS).kept[1].answers == ["2"]
    assert read_preferences([{"prompt": "q", "chosen": "a", "rejected": "b"}]).kept[0].answers == ["a", "b"]
    assert make("dataset", data=ROWS[:1]).reset(seed=0)[0] == ROWS[0]["question"]


def test_rows_are_named_by_their_content_and_come_back_from_a_run(tmp_path):
    data = as_data(ROWS)
    assert as_data(copy.deepcopy(ROWS)) == data != as_data(ROWS[1:])
    assert rows_of(pickle.loads(pickle.dumps(data))) == rows_of(copy.deepcopy(data)) == ROWS

    keep(data, tmp_path)
    keep("a.jsonl", tmp_path)
    (stored,) = tmp_path.iterdir()
    assert read_problems(recall(stored.name, tmp_path)) == read_problems(stored) == read_problems(data)
    assert recall("a.jsonl", tmp_path) == "a.jsonl"
    stored.write_text('{"question": "other"}\n')
    with pytest.raises(ValueError, match="has changed since"):
        recall(stored.name, tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        (7, "must be a path"),
        (["What is 2 + 2?"], "row 1 of the data must be a dict"),
        ({"train": ROWS, "test": ROWS}, "'train', 'test'; choose a split"),
        ([ROWS[0], {"question": "q", "check": print}], "row 2 of the data cannot be stored"),
        ([ROWS[0], {"question": "\ud800", "answer": 1}], "line 2: the prompt holds half a character"),
        ("openai/gsm8k", "no such file; a data set on the hub is named with its split"),
    ],
)
def test_what_is_not_rows_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        read_problems(data)


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="the limit is 1,000"):
        as_data(iter(lambda: ROWS[0], None))


def test_a_dataset_in_memory(datasets):
    dataset = datasets.Dataset.from_list(ROWS)
    for data in (dataset, dataset.with_format("pandas"), dataset.to_iterable_dataset(), dataset.to_pandas()):
        assert as_data(data) == as_data(ROWS)
    assert rows_of(dataset.select([2, 0])) == [ROWS[2], ROWS[0]]


def test_a_saved_dataset(datasets):
    splits = datasets.Dataset.from_list(ROWS).train_test_split(1, shuffle=False)
    splits.save_to_disk("saved")
    assert rows_of("saved:train") == rows_of(Path("saved/train")) == ROWS[:3]
    assert [problem.source for problem in read_problems("saved:test")] == ["saved:test, row 1"]
    for data in ("saved", "saved:dev"):
        with pytest.raises(ValueError, match="has the splits train, test; name one as saved:SPLIT"):
            read_problems(data)
    with pytest.raises(ValueError, match="has no splits"):
        read_problems("saved/train:test")


def test_a_name_with_a_config_and_a_split(datasets, write):
    Path("lab/sums").mkdir(parents=True)
    card = "---\nconfigs:\n"
    for config, rows in (("easy", ROWS[:1]), ("hard", ROWS[1:])):
        write(rows, f"lab/sums/{config}.jsonl")
        card += f"- config_name: {config}\n  data_files:\n  - split: test\n    path: {config}.jsonl\n"
    Path("lab/sums/README.md").write_text(card + "---\n")
    assert rows_of("lab/sums:hard:test") == ROWS[1:]
    assert rows_of("lab/sums:hard:test[1:2]") == ROWS[2:3]
    for data, cause in [("lab/sums:test", "'easy', 'hard'"), ("lab/sums:easy:dev", "test"), ("lab/no:a", "")]:
        with pytest.raises(ValueError, match=f"(?s)^{data}: cannot be loaded.*{cause}"):
            read_problems(data)


def test_without_the_library_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match=r"fastrl-engine\[datasets\]"):
        read_problems(tmp_path)
