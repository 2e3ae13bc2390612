"""Finds out before the first step whether the run could be saved after the last."""

import shutil
import warnings
from pathlib import Path

from fastrl.learner import Learner
from fastrl.models.loading import save_tokenizer
from fastrl.run import atomic
from fastrl.run.run import Run


def check_saving(run: Run, learner: Learner) -> None:
    """Writes all of a model's folder but its weights, and sees that those will have room."""

    def trial(folder: Path) -> None:
        learner.model.config.save_pretrained(folder)
        save_tokenizer(learner.tokenizer, folder)

    config, parameters = run.config, list(learner.model.parameters())
    model = sum(p.numel() for p in parameters) * (2 if config.save_dtype == "bfloat16" else 4)
    checkpoint = 12 * sum(p.numel() for p in parameters if p.requires_grad)  # with two moments, in float32
    atomic.rehearse(run.path / "model", trial)
    disk = shutil.disk_usage(run.path)
    if not disk.total:  # some network file systems do not say
        return
    room = f"the disk of {run.path} has {_mib(disk.free)} free"
    if model > disk.free:
        raise OSError(f"{room}, and the trained model needs {_mib(model)}: make room or choose another --out")
    others = len(getattr(config, "tasks", ())) + config.keep_best
    checkpoints = config.keep_checkpoints + 1 if config.save_every else 0
    if (needed := model * (1 + others) + checkpoint * checkpoints) > disk.free and not run.stored:
        message = f"fastrl: {room}, and the run's models and checkpoints may take {_mib(needed)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
