import json
import sys
from pathlib import Path

import pytest
import tiny

from fastrl.train import TrainConfig, train

SMALL = {"max_tokens": 3, "prompts_per_step": 4, "eval_size": 4, "steps": 4, "learning_rate": 0.01}


def letters(answer):
    text = answer if isinstance(answer, str) else "".join(m["content"] for m in answer)
    return sum(char.isascii() and char.isalpha() for char in text)


class Literate:
    """Likes letters, and notes what it is asked."""

    source = "literate"

    def __init__(self, fail_after=None):
        self.asked, self.fail_after = [], fail_after

    def compare(self, pairs):
        if self.fail_after is not None and len(self.asked) >= self.fail_after:
            raise KeyboardInterrupt
        self.asked += pairs
        return [0.5 + 0.15 * max(-3, min(3, letters(pair.a) - letters(pair.b))) for pair in pairs]


@pytest.fixture
def literate():
    return Literate


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def _prompts_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())  # loading a judge adds to it
    Path("data.jsonl").write_text("".join(json.dumps({"prompt": f"say {i}"}) + "\n" for i in range(40)))


@pytest.fixture
def run(model):
    def run(judge, /, out="run", resume=False, **settings):
        source = {} if "env" in settings else {"data": "data.jsonl"}
        config = TrainConfig(model=model, out=out, **SMALL | source | settings)
        return train(config, judge=judge, resume=resume, quiet=True)

    return run


@pytest.fixture
def lines():
    return lambda name: [json.loads(line) for line in Path(name).read_text().splitlines()]
