"""Whatever could make the last save or the report fail is found before the first step, or does not fail."""

import json
import resource
import shutil
import signal
from types import SimpleNamespace

import forked
import pytest
import tiny
from transformers import AutoModelForCausalLM

from fastrl.report import write_report
from fastrl.train import TrainConfig, train

ONE_TURN = f"train --model start {forked.ONE_TURN} --steps 3 --out run"


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(forked.furnish(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)  # which also undoes what loading a reward adds
    tiny.save(tmp_path / "start", num_hidden_layers=1)


def with_files_up_to(size, line):
    """A limit on the size of a file stands in for a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return forked.fastrl(line)


def run_with_files_up_to(size, line):
    from crashes import test_final_save  # by the name under which another process finds it

    return forked.run(".", test_final_save.with_files_up_to, size, line)


def test_a_generation_config_that_transformers_would_not_write_is_kept(tmp_path):
    published = {"eos_token_id": tiny.EOS, "temperature": 0.9, "top_p": 0.6, "length_penalty": 2.0}
    (tmp_path / "start/generation_config.json").write_text(json.dumps(published))
    assert forked.fastrl(ONE_TURN).status == 0
    saved = AutoModelForCausalLM.from_pretrained("run/model").generation_config
    assert (saved.temperature, saved.top_p, saved.length_penalty) == (0.9, 0.6, 2.0)


def test_a_tokenizer_that_does_not_fit_is_an_error_that_names_the_folder(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"word{i}" for i in range(1000)])
    tiny.model(vocab_size=len(tokenizer), hidden_size=4, num_hidden_layers=1).save_pretrained("start")
    tokenizer.save_pretrained("start")
    room = (tmp_path / "start/tokenizer.json").stat().st_size - 1000
    assert (tmp_path / "start/model.safetensors").stat().st_size < room
    result = run_with_files_up_to(room, ONE_TURN)
    assert (result.status, "fastrl: error: cannot write run/model" in result.err) == (1, True)
    assert not (tmp_path / "run").exists()  # it is found before step 1


def test_the_model_is_saved_where_a_checkpoint_does_not_fit_and_the_run_goes_on_from_it(tmp_path):
    room = 2 * (tmp_path / "start/model.safetensors").stat().st_size
    result = run_with_files_up_to(room, f"{ONE_TURN} --save-every 2")
    assert all(text in result.err for text in ("Saving failed: cannot write run/check", "are in run/model"))
    assert forked.fastrl(f"{ONE_TURN} --steps 2 --out two").status == 0
    assert len({(tmp_path / run / "model/model.safetensors").read_bytes() for run in ("run", "two")}) == 1
    assert "resuming after step 2" in forked.fastrl(f"{ONE_TURN} --resume").out


def test_a_disk_without_room_is_found_at_the_start(tmp_path, monkeypatch):
    size = (tmp_path / "start/model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=size * 0.9))
    assert "the trained model needs" in forked.fastrl(ONE_TURN).err
    assert not (tmp_path / "run").exists()
    with pytest.warns(RuntimeWarning, match="models and checkpoints may take"):
        train(TrainConfig(model="start", steps=0, eval_size=0, save_every=1, save_dtype="bfloat16"))


def test_a_run_that_left_out_many_rows_has_a_report(tmp_path):
    rows = [{"prompt": f"q{i}", "chosen": "a", "rejected": "b" if i < 8 else "a"} for i in range(6000)]
    data = tmp_path / f"{'long name ' * 20}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert forked.fastrl(f"dpo --model start --data '{data}' --out run").status == 0
    assert "accuracy" in write_report("run", "report.html").read_text()


def test_settings_too_large_to_read_back_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="neither resumed nor reported"):
        train(TrainConfig(model="start", stop=("x" * 1000,) * 1100, out="run"))
    assert not (tmp_path / "run").exists()
