import json
import shlex
from pathlib import Path

import pytest
import tiny

from fastrl.cli import main


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A chat model, and one like GPT-2: with no chat template and no pad token."""
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "llama", tie_word_embeddings=True)
    tiny.model("gpt2", pad_token_id=None).save_pretrained(folder / "gpt2")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tokenizer.pad_token = tokenizer.bos_token = None
    tokenizer.save_pretrained(folder / "gpt2")
    return folder


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(rows, name="data.jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    return write


@pytest.fixture
def command(capsys):
    """Returns what it printed."""

    def run(line, status=0):
        capsys.readouterr()
        try:
            ended = main(shlex.split(line))
        except SystemExit as stop:
            ended = stop.code
        out, err = capsys.readouterr()
        assert ended == status, err
        return err if status else out

    return run
