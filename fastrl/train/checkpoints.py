"""The whole state of a run in one safetensors file: weights, optimiser, and place in the data."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fastrl.train.base_loop import Assessment, BaseLoop
from fastrl.train.run_folder import RunFolder

FORMAT_VERSION = 1
MOMENTS = ("step", "exp_avg", "exp_avg_sq")
OF_THE_LOOP = "loop/"


def name_at(step: int) -> str:
    return f"checkpoints/step-{step:08d}.safetensors"


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("checkpoints/step-*.safetensors"))


def save(run: RunFolder, loop: BaseLoop, baseline: Assessment) -> None:
    """Keeps the two newest. `baseline` is the evaluation of the starting model."""
    tensors = {OF_THE_LOOP + name: tensor.detach().contiguous() for name, tensor in loop.tensors().items()}
    for name, parameter in loop.learner.named_parameters().items():
        tensors[f"weight/{name}"] = parameter.detach().contiguous()
        for moment, value in loop.learner.optimizer.state.get(parameter, {}).items():
            tensors[f"{moment}/{name}"] = value.contiguous()
    state = {
        "format_version": FORMAT_VERSION,
        "steps_done": loop.steps_done,
        "log_sizes": run.log_sizes,
        "baseline": baseline,
        **loop.state(),
    }
    run.replace(
        name_at(loop.steps_done), lambda file: save_file(tensors, file, {"fastrl": json.dumps(state)})
    )
    for path in saved(run.path)[:-2]:
        path.unlink()


@torch.no_grad()
def restore(path: Path, run: RunFolder, loop: BaseLoop) -> Assessment:
    """Puts the loop and the logs back as they were at the checkpoint, and returns its baseline."""
    learner = loop.learner
    try:
        with safe_open(path, "pt") as file:
            state, stored = json.loads(file.metadata()["fastrl"]), set(file.keys())
            if state["format_version"] != FORMAT_VERSION:
                raise ValueError(
                    f"its format_version is {state['format_version']}, which needs a newer fastrl"
                )
            for name, parameter in learner.named_parameters().items():
                parameter.copy_(file.get_tensor(f"weight/{name}").view_as(parameter))
                if f"step/{name}" in stored:
                    learner.optimizer.state[parameter] = {
                        moment: file.get_tensor(f"{moment}/{name}").to(parameter.device, copy=True)
                        for moment in MOMENTS
                    }
            own = [name for name in stored if name.startswith(OF_THE_LOOP)]
            tensors = {name.removeprefix(OF_THE_LOOP): file.get_tensor(name).clone() for name in own}
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot resume from {path}: {error}. Move it away to use the one before") from error
    loop.steps_done = state["steps_done"]
    try:
        loop.restore(state, tensors)
    except ValueError as error:
        raise ValueError(f"cannot resume {run.path}: {error}") from None
    if loop.steps_done > loop.steps:
        raise ValueError(f"cannot resume {run.path} up to step {loop.steps}: it is at {loop.steps_done}")
    run.cut_logs(state["log_sizes"])
    return dict(state["baseline"])
