"""The whole state of a run in one safetensors file: weights, optimiser, and place in the data."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fastrl.train.loop import Loop
from fastrl.train.run_folder import RunFolder

FORMAT_VERSION = 1
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def name_at(step: int) -> str:
    return f"checkpoints/step-{step:08d}.safetensors"


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("checkpoints/step-*.safetensors"))


def _fingerprint(loop: Loop) -> int:
    """Of the prompts alone: an answer that broke a reward function may be mended."""
    checksum = 0
    for problem in loop.problems:
        checksum = zlib.crc32(ascii(problem.prompt).encode(), checksum)
    return checksum


def save(run: RunFolder, loop: Loop, baseline: dict[str, Any]) -> None:
    """Keeps the two newest. `baseline` is the evaluation of the starting model."""
    tensors = {}
    for name, parameter in loop.learner.model.named_parameters():
        tensors[f"weight/{name}"] = parameter.detach().contiguous()
        for moment, value in loop.learner.optimizer.state.get(parameter, {}).items():
            tensors[f"{moment}/{name}"] = value.contiguous()
    state = {
        "format_version": FORMAT_VERSION,
        "steps_done": loop.steps_done,
        "problems_used": loop.problems_used,
        "policy_version": loop.collector.engine.version,
        "log_sizes": run.log_sizes,
        "prompts": _fingerprint(loop),
        "baseline": baseline,
    }
    run.replace(
        name_at(loop.steps_done), lambda file: save_file(tensors, file, {"fastrl": json.dumps(state)})
    )
    for path in saved(run.path)[:-2]:
        path.unlink()


@torch.no_grad()
def restore(path: Path, run: RunFolder, loop: Loop) -> dict[str, Any]:
    """Puts the loop and the logs back as they were at the checkpoint, and returns its baseline."""
    learner, engine = loop.learner, loop.collector.engine
    try:
        with safe_open(path, "pt") as file:
            state, stored = json.loads(file.metadata()["fastrl"]), set(file.keys())
            if state["format_version"] != FORMAT_VERSION:
                raise ValueError(
                    f"its format_version is {state['format_version']}, which needs a newer fastrl"
                )
            for name, parameter in learner.model.named_parameters():
                parameter.copy_(file.get_tensor(f"weight/{name}").view_as(parameter))
                if f"step/{name}" in stored:
                    learner.optimizer.state[parameter] = {
                        moment: file.get_tensor(f"{moment}/{name}").to(parameter.device, copy=True)
                        for moment in MOMENTS
                    }
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot resume from {path}: {error}. Move it away to use the one before") from error
    if state["prompts"] != _fingerprint(loop):  # held-out prompts may have been trained on
        raise ValueError(f"cannot resume {run.path}: the prompts in {loop.config.data} have changed since")
    if state["steps_done"] > loop.config.steps:
        raise ValueError(
            f"cannot resume {run.path} up to step {loop.config.steps}: it is at {state['steps_done']}"
        )
    engine.update_weights(learner.model.named_parameters())
    engine.version, loop.steps_done = state["policy_version"], state["steps_done"]
    loop.problems_used = state["problems_used"]
    run.cut_logs(state["log_sizes"])
    return dict(state["baseline"])
