"""Real runs, read back with TensorBoard's and W&B's own code."""

import json
import struct
import sys
from pathlib import Path

import pytest
import tiny

from fastrl.run import sinks
from fastrl.train import TrainConfig, train


def varied(completion_ids):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model, tmp_path):
    """Trains into tmp_path/run, or goes on there, and returns the metrics."""

    def go(steps, reward=varied, quiet=True, **settings):
        sizes = {"max_tokens": 2, "prompts_per_step": 2, "group_size": 4, "eval_size": 2, "save_every": 2}
        config = TrainConfig(model=model, out=tmp_path / "run", steps=steps, **sizes, **settings)
        train(config, rewards=[reward], resume=True, quiet=quiet)
        return [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    return go


@pytest.fixture
def killed_and_resumed(run, tmp_path):
    """The sink is off for two steps; the run then does step 3, loses it, and goes on to step 4."""

    def go(**sink):
        run(2)
        run(3, **sink)
        (tmp_path / "run/checkpoints/step-00000003.safetensors").unlink()
        return run(4, **sink)

    return go


def test_tensorboard_has_each_step_once(killed_and_resumed, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    metrics = killed_and_resumed(tensorboard=True)
    events = reader.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for name in ("reward", "step_seconds"):
        assert [event.step for event in events.Scalars(name)] == [1, 2, 3, 4]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([m[name] for m in metrics])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert [e.value for e in events.Scalars("summary/eval_after")] == pytest.approx([summary["eval_after"]])


def test_tensorboard_catches_up_on_what_it_missed(run, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps, on in [(1, True), (2, False), (3, True), (4, False), (4, True)]:
        run(steps, tensorboard=on)
    events = reader.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("reward")] == [1, 2, 3, 4]
    assert events.Scalars("summary/steps")[-1].value == 4


def wandb_records(file):
    """It is a LevelDB log: blocks of 32 KiB that hold fragments, each with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # all of a record, or its end
            yield Record.FromString(whole)
            whole = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def test_wandb_has_each_step_once_in_one_run(killed_and_resumed, tmp_path, monkeypatch, request):
    # Nothing may leave the machine, and the system monitor would ask a cloud's metadata service.
    off = dict.fromkeys(["_DISABLE_STATS", "_DISABLE_META", "_DISABLE_MACHINE_INFO"], "true")
    folders = dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", **off, **folders}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    request.addfinalizer(wandb.teardown)
    settings = wandb.setup().settings
    assert (settings.mode, settings.x_disable_stats, settings.x_disable_meta) == ("offline", True, True)

    metrics = killed_and_resumed(wandb=True)
    wandb.teardown()  # its service may still be writing the file
    records = [r for file in tmp_path.glob("run/wandb/offline-*/*.wandb") for r in wandb_records(file)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert sorted((row["_step"], row["reward"]) for row in rows) == [
        (m["step"], m["reward"]) for m in metrics
    ]
    (_,) = {record.run.run_id for record in records if record.HasField("run")}
    assert "learning_rate" in {item.key for record in records for item in record.run.config.update}


@pytest.mark.parametrize("name", sinks.KINDS)
def test_a_missing_library_is_named_before_anything_is_written(run, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{name}\]'"):
        run(1, **{name: True})
    assert not (tmp_path / "run").exists()


def test_a_sink_that_cannot_open_or_write_warns_once(run, tmp_path, monkeypatch):
    writer = pytest.importorskip("tensorboard.summary.writer.record_writer").RecordWriter
    run(1)
    (tmp_path / "run/tensorboard").touch()
    with pytest.warns(RuntimeWarning, match="without tensorboard.*FileExistsError") as caught:
        assert len(run(3, tensorboard=True)) == 3
    assert len(caught) == 1
    (tmp_path / "run/tensorboard").unlink()

    def full_at_step_5(completion_ids, trainer_state):
        if trainer_state.global_step == 4:
            monkeypatch.setattr(writer, "write", lambda _, data: Path("/dev/full").write_bytes(data))
        return varied(completion_ids)

    full_at_step_5.__name__ = varied.__name__
    with pytest.warns(RuntimeWarning, match="without tensorboard.*No space") as caught:
        assert len(run(6, full_at_step_5, tensorboard=True)) == 6
    assert len(caught) == 1


def test_a_real_run_shows_its_alarms_and_makes_a_report(run, tmp_path, capsys, data, tokenizer):
    metrics = run(7, lambda completions: [1.0] * len(completions), quiet=False)
    out, err = capsys.readouterr()
    assert (out.count("warning: rewards have"), out.count("warning: most samples"), err) == (1, 1, "")

    shown = data(tmp_path / "run")
    assert shown["curves"]["entropy"]["y"] == pytest.approx([m["entropy"] for m in metrics], rel=1e-5)
    assert sum(dict(shown["phases"]).values()) == pytest.approx(sum(m["step_seconds"] for m in metrics))
    assert dict(shown["phases"])["scoring"] > 0
    logged = map(json.loads, (tmp_path / "run/episodes.jsonl").read_text().splitlines())
    for episode, line in zip(shown["episodes"], logged, strict=True):
        text = "".join(shown["pieces"][i][0] for part in episode["parts"] for i in part["pieces"])
        assert text == tokenizer.decode(line["token_ids"])
