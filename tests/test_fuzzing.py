"""Sound input, mutated at random, gives a result or the error that is meant for users. Nothing else escapes.

FASTRL_FUZZ=50 tries fifty times as many inputs. Data files and chat formats are fuzzed with their own tests.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import warnings
from fractions import Fraction
from pathlib import Path

import pytest

from fastrl.cli.flags import parser_for
from fastrl.config.files import RECIPES, read_config, to_toml
from fastrl.envs import ChatEnv, make
from fastrl.envs.adapters.evaluated import harmless
from fastrl.envs.tools import Search, Toolbox, ToolError, calculator
from fastrl.report import write_report
from fastrl.rewards.judges.labels import LabelStore
from fastrl.run import checkpoints
from fastrl.train import TrainConfig
from fastrl.user_code.outages import http_outage

EFFORT = float(os.environ.get("FASTRL_FUZZ", 1))
RUNS = Path(__file__).with_name("released") / "runs"
VALUES = [
    *("0", "-1", "1.5", "1e999", "-1e308", "1e-400", "9" * 30, "9" * 5000, "NaN", "nan", "inf", "-Infinity"),
    *(
        "null",
        "true",
        "[]",
        "{}",
        "[[]]",
        "[null]",
        '{"a": 1}',
        "{a = 1}",
        "1979-05-27",
        "[" * 400 + "]" * 400,
    ),
    *('""', '"x"', '"~nobody/"', '"\\u0000"', '"\\ud800"', '"</script>"', "²", "\u0663", "\0", "\ufeff"),
]
TOKEN = re.compile(r'"[^"\n]*"|\[[^][]*\]|[\w.+-]+|\s+|.', re.S)


def mutants(samples, count):
    """Most edits keep the syntax, so that they reach the code behind the library that reads it."""
    draw = random.Random(0)
    for _ in range(int(count * EFFORT)):
        tokens = TOKEN.findall(draw.choice(samples))
        for _ in range(draw.choice([1, 1, 2, 4])):
            words = [index for index, token in enumerate(tokens) if token[-1:].isalnum() or len(token) > 1]
            at, kind = draw.choice(words or [0]), draw.random()
            if kind < 0.6:
                tokens[at : at + 1] = [draw.choice(VALUES)]
            elif kind < 0.8:
                tokens[at : at + 1] = [draw.choice(TOKEN.findall(draw.choice(samples)))]
            else:
                at = draw.randrange(len(tokens) + 1)
                tokens[at : at + draw.choice([0, 1, 3, len(tokens)])] = (
                    tokens[at : at + draw.randrange(3)] * 2
                )
        yield "".join(tokens)


@contextlib.contextmanager
def only(refusal, text, naming=""):
    """A refusal must name the file, which also tells it from a ValueError of Python's own."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BaseException as error:
        if not (isinstance(error, refusal) and naming in str(error)):
            error.add_note(f"The input was {text!r:.3000}")
            raise


def test_config_files(tmp_path):
    samples = [path.read_text() for path in [*RECIPES.values(), RUNS / "tasks/run/config.toml"]]
    for text in mutants(samples, 300):
        (tmp_path / "mine.toml").write_text(text)
        with only(ValueError, text, "mine.toml"):
            config = read_config(TrainConfig, tmp_path / "mine.toml")
            (tmp_path / "stored.toml").write_text(to_toml(config))
            stored = read_config(TrainConfig, tmp_path / "stored.toml")
            assert to_toml(stored) == to_toml(config)


def test_command_lines(monkeypatch):
    def refuse(_, message):
        raise argparse.ArgumentError(None, message)

    parser = parser_for(TrainConfig, "train")
    monkeypatch.setattr(type(parser), "error", refuse)
    samples = [
        "--model m --data d.jsonl --reward math r.py:f --reward-weights 1 0.5 --lr 1e-5 --steps 3 --stop x",
        '--env nim --env-args stones=5 style="terse" pile=[1,2] --tools python --max-turns 2 --env-timeout 1',
        "--algorithm ppo --group-size 1 --lora-rank 8 --cache-gib 0.5 --temperature 0.7 --top-p 1 --seed 1",
    ]
    for line in mutants(samples, 300):
        with only((ValueError, argparse.ArgumentError), line):
            to_toml(TrainConfig(**parser.flags(line.split()))).encode()


@pytest.mark.parametrize("name", ["config.toml", "summary.json", "metrics.jsonl", "episodes.jsonl"])
def test_run_folders_in_a_report(tmp_path, name):
    run = shutil.copytree(RUNS / "mtpo/run", tmp_path / "run")
    shutil.copy(RUNS / "rlhf/run/sft/summary.json", run)
    shutil.copytree(RUNS / "start", run / "start")
    (run / "episodes.jsonl").write_text("".join((run / "episodes.jsonl").read_text().splitlines(True)[:3]))
    for index, text in enumerate(mutants([(run / name).read_text()], 40)):
        (run / name).write_text(text)
        with only(() if name.endswith(".jsonl") else ValueError, text, name):  # a log's bad lines are skipped
            page = write_report(run, tmp_path / "page.html", episodes=[1000, 2][index % 2]).read_text()
            assert page.count("</script>") == page.count("<script")


def test_label_files(tmp_path):
    file = tmp_path / "labels.jsonl"
    for text in mutants([(RUNS / name / "run/labels.jsonl").read_text() for name in ("mtpo", "sea")], 150):
        file.write_text(text)
        with only(ValueError, text, "labels.jsonl, line"):
            assert len(LabelStore(file)) == len(LabelStore(file)) <= len(text.splitlines())


def test_checkpoint_headers(tmp_path):
    whole = (RUNS / "lora/run/checkpoints/step-00000002.safetensors").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header, file = json.loads(whole[8:end]), tmp_path / "step-00000002.safetensors"
    sound = checkpoints.verified(RUNS / "lora/run/checkpoints" / file.name).state
    for text in mutants([header["__metadata__"]["fastrl"]], 150):
        changed = json.dumps(header | {"__metadata__": {"fastrl": text}}).encode()
        file.write_bytes(len(changed).to_bytes(8, "little") + changed + whole[end:])
        with only(ValueError, text, file.name):
            # Those of the first release have no checksum.
            assert checkpoints.verified(file).state == sound or '"checksum"' not in text


def test_retry_after_headers():
    for text in mutants(["120", "1.5", "Fri, 31 Dec 2027 23:59:59 GMT", "Sun Nov  6 08:49:37 1994"], 300):
        with only((), text):
            assert http_outage("it", 429, text).retry_after >= 0


def test_what_a_model_writes():
    samples = [
        "round(-(2 + 3.5e2) * 4^2 / sqrt(25), 2) % 7 // 1",
        "comb(50, 3) + 5! - log(8, 2) ** .5 + max(1, gcd(4, 6), exp(2)) * floor(pi)",
        "<think>1 2</think> I say \\boxed{42}, or <answer>[1, 2, 3]</answer>",
    ]
    games = [ChatEnv.of(make(name)) for name in ("guess-number", "mastermind", "nim", "digits", "median")]
    box = Toolbox([Search(samples)], timeout=None)
    for text in mutants(samples, 300):
        with only(ToolError, text):
            harmless(text)
            for game in games:
                game.reset(seed=0)
                assert -1 <= game.step(text)[1] <= 1
            (found,) = box.run(json.dumps({"name": "search", "arguments": {"query": text}}))
            assert found.ok or "malformed" in found.content
            Fraction(calculator(text).split()[0])
