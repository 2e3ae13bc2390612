"""Algorithms by name, and a user's own."""

import pytest

from fastrl.algorithms import ALGORITHMS, Algorithm, load_algorithm
from fastrl.train import TrainConfig

OWN = """
from fastrl import Algorithm

def signs(batch):
    return batch.rewards.sign()

SIGNS = Algorithm(signs, needs_groups=False)
"""


def test_a_file_names_an_algorithm_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # which also undoes what loading adds
    (file := tmp_path / "own.py").write_text(OWN)
    assert load_algorithm(f"{file}:SIGNS").advantages.__name__ == "signs"
    with pytest.raises(ValueError, match=r"is a function, not a fastrl.Algorithm"):
        load_algorithm(f"{file}:signs")
    with pytest.raises(ValueError, match="has no 'SIGN'"):
        load_algorithm(f"{file}:SIGN")


def test_a_config_does_not_import_the_file():
    assert TrainConfig(algorithm="elsewhere.py:MINE").algorithm == "elsewhere.py:MINE"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reduction": "mean"}, "reduction must be one of token_mean"),
        ({"ratio": "sequence", "surrogate": ALGORITHMS["sapo"].surrogate}, "ratio must be one of token;"),
        ({"old_logprobs": "engine"}, "old_logprobs"),
        ({"sampling_rounds": 0}, "at least 1"),
    ],
)
def test_an_algorithm_checks_its_fields(fields, message):
    with pytest.raises(ValueError, match=message):
        Algorithm(len, **fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "CISP"}, "did you mean cispo"),
        ({"algorithm": "distill"}, "name a --teacher"),
        ({"minibatches": 9}, "9 minibatches cannot share 8 prompts_per_step"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        TrainConfig(**settings)
