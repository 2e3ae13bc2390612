"""The whole state of a run: weights, optimiser, and place in the data. One file, or a folder of shards."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastrl.models import lora
from fastrl.train.atomic import discard
from fastrl.train.base_loop import Assessment, BaseLoop
from fastrl.train.distributed import shard_files
from fastrl.train.run_folder import RunFolder
from fastrl.train.updater import Updater

FORMAT_VERSION = 1
OF_THE_LOOP = "loop/"
STATE_FILE = "state.json"  # among shards

State = dict[str, Any]


class Damaged(ValueError):
    """The checkpoint is not as it was written."""


def name_at(step: int, sharded: bool = False) -> str:
    return f"checkpoints/step-{step:08d}" + (".shards" if sharded else ".safetensors")


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = (path for end in ("safetensors", "shards") for path in folder.glob(f"checkpoints/step-*.{end}"))
    return sorted((path for path in paths if path.stem.removeprefix("step-").isdecimal()), key=step_of)


def save(run: RunFolder, loop: BaseLoop, baseline: Assessment) -> None:
    """Keeps the two newest. `baseline` is the evaluation of the starting model."""
    run.flush_logs(durably=True)
    state = {
        "format_version": FORMAT_VERSION,
        "steps_done": loop.steps_done,
        "log_sizes": run.log_sizes,
        "baseline": baseline,
        "origin": loop.learner.origin,
        **loop.state(),
    }
    write = _write_shards if loop.sharded else _write_file
    run.replace(name_at(loop.steps_done, loop.sharded), lambda path: write(path, loop, state))
    for path in saved(run.path)[:-2]:
        discard(path)


def export(run: RunFolder, loop: BaseLoop) -> None:
    """The present weights, as other programs load them."""
    if lora.adapted(loop.learner.model):
        run.replace("adapter", loop.save_adapter)
    else:
        discard(run.path / "adapter")  # of an earlier stage
    run.replace("model", loop.save_model)


def _write_file(path: Path, loop: BaseLoop, state: State) -> None:
    tensors = _tensors(loop.learner) | {OF_THE_LOOP + name: x for name, x in loop.tensors().items()}
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    checksum = _checksum(state, _contents(tensors, tensors.__getitem__))
    save_file(tensors, path, {"fastrl": json.dumps(state | {"checksum": checksum})})


def _write_shards(folder: Path, loop: BaseLoop, state: State) -> None:
    parts = loop.everywhere(_write_own_shard, folder)
    checksum = _checksum(state, _listing({name: crc for part in parts for name, crc in part.items()}))
    (folder / STATE_FILE).write_text(json.dumps(state | {"checksum": checksum}), "utf-8")


def _write_own_shard(loop: BaseLoop, folder: Path) -> dict[str, int]:
    return shard_files.write(folder, _tensors(loop.learner))


def _tensors(learner: Updater) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, parameter in learner.named_parameters().items():
        moments = learner.optimizer.state.get(parameter, {})
        tensors |= {f"{kind}/{name}": x.detach() for kind, x in {"weight": parameter, **moments}.items()}
    return tensors


def _contents(names: Iterable[str], tensor: Callable[[str], Tensor]) -> Iterator[Any]:
    for name in sorted(names):
        value = tensor(name).to("cpu", copy=True, memory_format=torch.contiguous_format)
        yield f"{name} {value.dtype} {list(value.shape)}".encode()
        yield value.flatten().view(torch.uint8).numpy()


def _listing(checksums: dict[str, int]) -> list[bytes]:
    return [f"{name} {checksums[name]}".encode() for name in sorted(checksums)]


def _checksum(state: State, contents: Iterable[Any]) -> int:
    checksum = zlib.crc32(json.dumps(state).encode())
    for block in contents:
        checksum = zlib.crc32(block, checksum)
    return checksum


def _verified_state(path: Path) -> State:
    """Reads all of the checkpoint. Those of the first release have no checksum."""
    try:
        if path.is_dir():
            return _verified(path, (path / STATE_FILE).read_bytes(), _listing(shard_files.checksums(path)))
        with safe_open(path, "pt") as file:
            return _verified(path, file.metadata()["fastrl"], _contents(file.keys(), file.get_tensor))
    except (SafetensorError, FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as e:
        raise Damaged(f"{path} is damaged ({e})") from e


def _verified(path: Path, text: str | bytes, contents: Iterable[Any]) -> State:
    state: State = json.loads(text)
    if (version := state["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"cannot resume from {path}: its format_version, {version}, needs a newer fastrl")
    if "checksum" in state and state.pop("checksum") != _checksum(state, contents):
        raise Damaged(f"{path} is damaged (its checksum does not match)")
    return state


def newest_sound(folder: Path) -> tuple[Path, State, dict[Path, Damaged]]:
    """With its state, and what is wrong with each newer one."""
    damaged: dict[Path, Damaged] = {}
    for path in reversed(saved(folder)):
        try:
            return path, _verified_state(path), damaged
        except Damaged as error:
            damaged[path] = error
    faults = "; ".join(map(str, damaged.values())) or f"{folder} has no checkpoint"
    raise ValueError(f"cannot resume: {faults}. To start again from step 1, move the checkpoints away")


def restore(run: RunFolder, loop: BaseLoop, say: Callable[[str], None]) -> Assessment:
    """Puts the loop and the logs back as they were at the newest sound checkpoint. Returns its baseline."""
    path, state, damaged = newest_sound(run.path)
    if state["steps_done"] > loop.steps:
        raise ValueError(f"cannot resume {run.path} up to step {loop.steps}: it is at {state['steps_done']}")
    try:
        if state.get("origin", loop.learner.origin) != loop.learner.origin:
            raise ValueError(f"it needs the weights in {loop.learner.config.model}, which have changed since")
        loop.everywhere(_load, path, state)
    except ValueError as error:
        raise ValueError(f"cannot resume {run.path}: {error}") from error
    for bad, fault in damaged.items():  # out of the way, or it would count as one of the two newest
        aside = bad.with_name(f"{bad.name}.damaged")
        discard(aside)
        say(f"{fault}; it is now {bad.rename(aside).name}, and the run goes back to {path.name}")
    run.cut_logs(state["log_sizes"])
    return dict(state["baseline"])


@torch.no_grad()
def _load(loop: BaseLoop, path: Path, state: State) -> None:
    own = {}
    try:
        if path.is_dir():
            shard_files.read(path, _room_for(shard_files.names(path), loop.learner))
        else:
            with safe_open(path, "pt") as file:
                stored = file.keys()
                for name, tensor in _room_for(stored, loop.learner).items():
                    shard_files.fill(tensor, file.get_tensor(name))
                names = [name for name in stored if name.startswith(OF_THE_LOOP)]
                own = {name.removeprefix(OF_THE_LOOP): file.get_tensor(name).clone() for name in names}
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit the model: {error}") from error
    loop.steps_done = state["steps_done"]
    loop.restore(state, own)


def _room_for(stored: Iterable[str], learner: Updater) -> dict[str, Tensor]:
    """The learner's tensors, once it has moments for each parameter that had been updated."""
    updated = {name.removeprefix("step/") for name in stored if name.startswith("step/")}
    for name, parameter in learner.named_parameters().items():
        if name in updated:
            learner.optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.empty_like(parameter),
                "exp_avg_sq": torch.empty_like(parameter),
            }
    return _tensors(learner)
