"""Turns a checkpoint into a model that other programs load."""

import contextlib
import os
from pathlib import Path

from fastrl.config.files import read_run_config
from fastrl.config.offline import OfflineSettings
from fastrl.config.run import RunSettings
from fastrl.config.train import TrainConfig
from fastrl.models.loading import find_adapter
from fastrl.run import atomic, checkpoints
from fastrl.run.folder import is_run, starting_model
from fastrl.run.run import require_one_process
from fastrl.train import offline, setup

Place = str | os.PathLike[str]


def export(
    source: Place,
    out: Place,
    *,
    step: int | None = None,
    adapter: bool = False,
    save_dtype: str | None = None,
) -> Path:
    """Writes the model of a checkpoint to the new folder `out`, and returns which checkpoint it was.

    `source` is a checkpoint, or a run folder: then it is the one of `step`, or the newest. With `adapter`,
    a LoRA adapter is written alone and not merged in. `save_dtype` replaces that of the run.
    """
    require_one_process("fastrl export")
    path, out = _find(Path(source).expanduser(), step), Path(out).expanduser()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is not empty: choose another --out")
    run, checkpoint = path.absolute().parents[1], checkpoints.verified(path)
    changes = {"device": "cpu", "fsdp": False} | ({"save_dtype": save_dtype} if save_dtype else {})
    config = _of_its_stage(read_run_config(run, changes), run, checkpoint.state.get("stage"))
    if adapter and not (config.lora_rank or find_adapter(config.model)):
        raise ValueError(f"{run} trained the whole model, so it has no adapter")

    # A reward model is centred on its data, and the data decides the template of a model that had none.
    loop = offline.LOOPS[config.command](config) if isinstance(config, OfflineSettings) else None
    learner = loop.learner if loop else setup.load_learner(config)
    try:
        state = checkpoints.read(checkpoint, learner, config.model, optimizer=False)
        if loop:
            loop.restore(state)
    except ValueError as error:
        raise ValueError(f"cannot export {path}: {error}") from error
    dtype = None if config.save_dtype == "auto" else config.save_dtype
    with loop.finished_weights() if loop else contextlib.nullcontext():
        atomic.replace(out.absolute(), lambda folder: learner.save(folder, merge=not adapter, dtype=dtype))
    return path


def is_checkpoint(path: Place) -> bool:
    whole = Path(path).absolute()
    return is_run(whole.parent.parent) and whole in checkpoints.saved(whole.parent.parent)


def _find(source: Path, step: int | None) -> Path:
    if is_checkpoint(source) and step in (None, checkpoints.step_of(source)):
        return source
    if not is_run(source):
        wanted = "a checkpoint in one" if step is None else f"its checkpoint of step {step}"
        raise FileNotFoundError(f"{source} is neither a run folder nor {wanted}")
    kept = {checkpoints.step_of(path): path for path in checkpoints.saved(source)}
    if not kept:
        raise FileNotFoundError(f"{source} has no checkpoint: a run writes them with --save-every")
    if step is not None and step not in kept:
        raise FileNotFoundError(
            f"{source} has no checkpoint of step {step}, only of {', '.join(map(str, kept))}"
        )
    return kept[max(kept) if step is None else step]


def _of_its_stage(config: RunSettings, run: Path, stage: int | None) -> RunSettings:
    """Returns the config with the model and the adapter that the checkpoint's stage began with."""
    changes: dict[str, object] = {"model": starting_model(run, config.model, stage or 0)}
    if isinstance(config, TrainConfig) and stage is not None:
        changes |= {key: value for key, value in config.tasks[stage].items() if key.startswith("lora_")}
    return config.but(**changes)
