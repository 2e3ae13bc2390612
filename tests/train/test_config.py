from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.config.files import to_toml
from fastrl.train import TrainConfig, load_config

TEXT = 'steps = 7\nlearning_rate = 1e-5\nsystem_prompt = "Sé breve"\nreward = ["math"]\n'


def load(tmp_path, text, encoding="utf-8", **overrides):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "c.toml", **overrides)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8-sig"),
        (TEXT.replace("\n", "\r\n"), "utf-16"),
        (TEXT.replace("learning_rate", "Learning-Rate"), "utf-8"),
        (TEXT.replace("1e-5", '"1e-5"').replace('["math"]', '"math"') + 'format-version = "1"', "utf-8"),
    ],
)
def test_a_config_as_people_save_it(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding) == TrainConfig(
        steps=7, learning_rate=1e-5, system_prompt="Sé breve"
    )


def test_overrides_win_and_home_is_expanded(tmp_path):
    config = load(tmp_path, TEXT + 'out = "~/run"\nreward_weights = 2', steps=9)
    assert (config.steps, config.out, config.reward_weights) == (9, str(Path.home() / "run"), (2,))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learnig_rate = 1", r"unknown setting 'learnig_rate' \(did you mean 'learning_rate'"),
        ("self = 1", "unknown setting 'self'"),
        ("[train]\nsteps = 1", "unknown setting 'train'"),
        ("steps = true", "steps = True"),
        ("steps = 1.5", "steps = 1.5"),
        ("learning_rate = nan", "learning_rate = nan"),
        ("learning_rate = 1e5", "less than or equal to 1"),
        ("algorithm = 'a2c'", "dr_grpo"),
        ("group_size = 1", "group_size must be at least 2"),
        ("steps = 1\nSteps = 2", "steps is set twice"),
        ("steps: 1", "not valid TOML.*line 1"),
        ("format_version = 2", "format_version 2"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"c.toml.*{cause}"):
        load(tmp_path, text)


AWKWARD = st.lists(st.sampled_from("a \"'\\\n\r\t\0#é\U0001f600")).map("".join)


@given(AWKWARD, st.lists(AWKWARD, max_size=2), st.floats(0, 1), st.integers(0, 2**63 - 1))
def test_a_written_config_reads_back_the_same(tmp_path, system_prompt, stop, learning_rate, seed):
    config = TrainConfig(system_prompt=system_prompt, stop=stop, learning_rate=learning_rate, seed=seed)
    assert load(tmp_path, to_toml(config)) == config
