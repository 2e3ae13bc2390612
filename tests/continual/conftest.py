import json
import sys
from pathlib import Path

import pytest
import tiny

# Two tasks at odds with each other. While the file "fault" exists, a step fails once, at the count in it.
REWARDS = """
from pathlib import Path

def low(completion_ids):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]

def high(completion_ids, trainer_state):
    if Path("fault").exists() and trainer_state.global_step == int(Path("fault").read_text()):
        Path("fault").unlink()
        raise RuntimeError("as planned")
    return [1 - share for share in low(completion_ids)]

def longer(prompt, a, b):
    return 0.5 if len(a) == len(b) else float(len(a) > len(b))
"""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def _in_a_folder_with_data_and_rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())  # loading a reward adds to it
    Path("toys.py").write_text(REWARDS)
    rows = ({"question": f"{i} + 1?", "answer": 7} for i in range(40))
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def lines():
    return lambda name: [json.loads(line) for line in Path(name).read_text().splitlines()]
