from pathlib import Path

import pytest
import tiny
import torch

from fastrl.chat import ChatFormat
from fastrl.run import folder as run_folder


def contents():
    return {
        path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if "pyc" not in str(path)
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--learning_rate 1e-5", "did you mean --learning-rate?"),
        ("--steps", "--steps: expected one argument"),
        ("--steps many", "steps = 'many'"),
        ("--temperature 0", "temperature = '0'"),
        ("--group-size 1", "at least 2"),
        ("--device abacus", "'abacus' cannot be used"),
        ("--reward-weights 1 2", "2 reward weights for 1"),
        ("--stop ''", "not empty"),
        ("--cache-gib 1e-7", "cache"),
        ("nonsense", "neither a config file nor a recipe"),
        ("--data absent.csv", "absent.csv"),
        ("--model ./absent --out a/b/c", "'./absent' is not a folder"),
        ("--model .", "cannot load model"),
        # These name a missing model too: the folder is checked before it is loaded.
        ("--model ./absent --out data.jsonl/run", "cannot write to data.jsonl/run"),
        ("--model ./absent --out data.jsonl", "a file is in the way"),
        ("--model ./absent --out .", "exists and is not empty"),
    ],
)
def test_a_bad_flag_is_one_line_and_leaves_nothing(train, flags, cause):
    before = contents()
    assert train(flags).failed_with(cause)
    assert contents() == before


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"question": "1 +', "JSON"),
        ('{"question": "", "answer": 1}', "empty"),
        ('{"question": "' + "x" * 300 + '", "answer": 1}', "too long"),
    ],
    ids=["broken", "empty", "long"],
)
def test_a_bad_row_is_named_before_training(train, row, cause):
    with open("data.jsonl", "a") as file:
        file.write(row + "\n")
    assert train().failed_with("data.jsonl, line 11", cause)
    assert not Path("run").exists()


@pytest.mark.filterwarnings("default:fastrl")
def test_long_rows_are_named_or_skipped(train, fastrl, read, monkeypatch):
    with open("data.jsonl", "a") as file:
        file.writelines(f'{{"question": "{"x" * size}", "answer": 1}}\n' for size in (220, 5_000_000))
    longest, encode = [0], ChatFormat.encode
    monkeypatch.setattr(
        ChatFormat, "encode", lambda c, text, **how: longest.append(len(text)) or encode(c, text, **how)
    )
    assert train().failed_with("line 12: the prompt is too long for a context", "--max-prompt-tokens 255")
    refused = train("--cache-gib 0.0001")
    assert refused.failed_with("line 11", "line 12", "too long for the cache", "1 more", "raise --cache-gib")
    result = train(f"--cache-gib 0.0001 {refused.err.partition('rows with ')[2]}")
    assert (result.status, "2 of 12 prompts have over" in result.err) == (0, True)
    assert len({episode["prompt"] for episode in read("run/episodes.jsonl")}) == 8
    assert fastrl("eval --run run").status == 0
    assert max(longest) < 100_000


def test_data_without_answers_is_refused_before_the_model_loads(train):
    Path("data.jsonl").write_text('{"prompt": "a", "gold": 1}\n{"prompt": "b", "gold": 2}')
    assert train("--model ./absent", reward="math").failed_with("'answer'", "gold", "--answer-column")


@pytest.mark.parametrize("flags", ["", "--eval-size 0"])
def test_nan_weights_are_named(train, flags):
    model = tiny.model()
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    model.save_pretrained(tiny.save("broken"))
    assert train(f"--model broken {flags}").failed_with("NaN", "weights")
    assert not Path("run").exists()


def test_after_a_failure_at_the_first_step_the_same_command_works(train):
    Path("fault").write_text("1 1 / 0")
    assert train("--eval-size 0").failed_with("toy raised ZeroDivisionError")
    Path("fault").unlink()
    assert train("--eval-size 0").status == 0


def test_an_existing_folder_is_never_written_over(train):
    train("--steps 1")
    Path("mine").mkdir()
    Path("mine/config.toml").write_text("# my notes\nsteps = 1")
    Path("run/final-state.safetensors").unlink()  # which release 0.2.0 did not write
    before = contents()
    assert train("--resume --steps 2").failed_with("kept no checkpoint", "--model run/model")
    assert train().failed_with("run exists", "--resume")
    assert train("--resume --steps 1").status == 0
    assert train("--resume --seed 1").failed_with("seed = 0, not 1")
    assert train("--out mine --resume").failed_with("mine exists")
    assert contents() == before


def test_two_runs_cannot_share_a_folder(train):
    with run_folder.claim(Path("run"), resume=False):
        assert train().failed_with("another run is writing to run")
        assert train("--resume").failed_with("another run")
