"""The whole state of a run: weights, optimiser, and place in the data. One file, or a folder of shards."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from fastrl.learner import Learner
from fastrl.models.loading import explained
from fastrl.models.multimodal import whole_model
from fastrl.parallel import shard_files
from fastrl.run.atomic import discard
from fastrl.run.run import Run

FORMAT_VERSION = 1
OF_THE_LOOP = "loop/"
STATE_FILE, LOOP_FILE = "state.json", "loop.tensors"  # among shards; the second is in safetensors' format
FINAL = "final-state.safetensors"  # what a run with no checkpoint needs besides its model, to go further

State = dict[str, Any]


class Damaged(ValueError):
    """The checkpoint is not as it was written."""


class Checkpoint(NamedTuple):
    path: Path
    state: State  # without its tensors
    damaged: dict[Path, str]  # what is wrong with each newer one


def name_at(step: int, sharded: bool = False) -> str:
    return f"checkpoints/step-{step:08d}" + (".shards" if sharded else ".safetensors")


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def saved(folder: Path) -> list[Path]:
    """Returns the checkpoints of a run, oldest first."""
    paths = (path for end in ("safetensors", "shards") for path in folder.glob(f"checkpoints/step-*.{end}"))
    return sorted((path for path in paths if path.stem.removeprefix("step-").isdecimal()), key=step_of)


def write_checkpoint(run: Run, learner: Learner, state: State) -> None:
    """Writes a checkpoint, and removes those that are no longer to be kept."""
    plain, tensors = _prepared(run, learner, state)
    name = name_at(state["steps_done"], learner.sharded)
    if learner.sharded:
        run.write(name, lambda folder: _write_shards(folder, learner, plain, tensors), collective=True)
    else:
        run.write(name, lambda file: _write_file(file, plain, learner.state_dict() | _of_the_loop(tensors)))
    if not run.ranks.rank:
        for path in [*saved(run.path)[: -run.config.keep_checkpoints], run.path / FINAL]:
            discard(path)


def write_final(run: Run, learner: Learner, state: State) -> None:
    """Writes a checkpoint with no optimiser, and without the weights that the run's model folder holds."""
    plain, tensors = _prepared(run, learner, state)
    prefix = "weight/" if learner.has_adapter else "weight/fastrl_head."
    weights = {name: x for name, x in learner.state_dict().items() if name.startswith(prefix)}
    weights = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in weights.items()}
    run.write(FINAL, lambda file: _write_file(file, plain, weights | _of_the_loop(tensors)))


def _prepared(run: Run, learner: Learner, state: State) -> tuple[State, dict[str, Tensor]]:
    run.ranks.first(lambda: run.folder.flush_logs(durably=True))
    tensors = {name: x.detach().contiguous() for name, x in state.items() if isinstance(x, Tensor)}
    header = {"format_version": FORMAT_VERSION, "log_sizes": run.folder.log_sizes, "origin": learner.origin}
    return header | {name: x for name, x in state.items() if name not in tensors}, tensors


def _of_the_loop(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {OF_THE_LOOP + name: tensor for name, tensor in tensors.items()}


def _write_file(path: Path, state: State, tensors: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    checksum = _checksum(state, _contents(tensors, tensors.__getitem__))
    save_file(tensors, path, {"fastrl": json.dumps(state | {"checksum": checksum})})


def _write_shards(folder: Path, learner: Learner, state: State, tensors: dict[str, Tensor]) -> None:
    checksums = learner.save_shards(folder)
    if not learner.ranks.rank:
        if tensors:
            (folder / LOOP_FILE).write_bytes(save(tensors))
        checksum = _checksum(state, _listing(folder, checksums))
        (folder / STATE_FILE).write_text(json.dumps(state | {"checksum": checksum}), "utf-8")


def _contents(names: Iterable[str], tensor: Callable[[str], Tensor]) -> Iterator[Any]:
    for name in sorted(names):
        value = tensor(name).to("cpu", copy=True, memory_format=torch.contiguous_format)
        yield f"{name} {value.dtype} {list(value.shape)}".encode()
        yield value.flatten().view(torch.uint8).numpy()


def _listing(folder: Path, checksums: dict[str, int]) -> list[bytes]:
    own = [file.read_bytes() for file in folder.glob(LOOP_FILE)]
    return [f"{name} {checksums[name]}".encode() for name in sorted(checksums)] + own


def _checksum(state: State, contents: Iterable[Any]) -> int:
    checksum = zlib.crc32(json.dumps(state).encode())
    for block in contents:
        checksum = zlib.crc32(block, checksum)
    return checksum


def verified(path: Path) -> Checkpoint:
    """Reads all of the checkpoint. Those of the first release have no checksum."""
    try:
        if path.is_dir():
            text, contents = (path / STATE_FILE).read_bytes(), _listing(path, shard_files.checksums(path))
            return Checkpoint(path, _verified(path, text, contents), {})
        with safe_open(path, "pt") as file:
            state = _verified(path, file.metadata()["fastrl"], _contents(file.keys(), file.get_tensor))
            return Checkpoint(path, state, {})
    except (SafetensorError, FileNotFoundError, UnicodeError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error


def _verified(path: Path, text: str | bytes, contents: Iterable[Any]) -> State:
    try:
        state: State = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error
    if (version := state["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"cannot resume from {path}: its format_version, {version}, needs a newer fastrl")
    if "checksum" in state and state.pop("checksum") != _checksum(state, contents):
        raise Damaged(f"{path} is damaged (its checksum does not match)")
    return state


def newest_sound(folder: Path) -> Checkpoint | None:
    """Returns None if the run has no checkpoint at all."""
    damaged: dict[Path, str] = {}
    for path in reversed(saved(folder)):
        try:
            return verified(path)._replace(damaged=damaged)
        except Damaged as error:
            damaged[path] = str(error)
    if damaged:
        faults = "; ".join(damaged.values())
        raise ValueError(f"cannot resume: {faults}. To start again from step 1, move the checkpoints away")
    return None


def read(checkpoint: Checkpoint, learner: Learner, model: str, optimizer: bool = True) -> State:
    """Loads the weights and the optimiser into a learner of `model`. Returns the state, with its tensors."""
    path, state, _ = checkpoint
    if learner.origin is not None and state.get("origin") not in (None, learner.origin):
        raise ValueError(f"it needs the weights in {model}, which have changed since")
    try:
        if path.is_dir():
            learner.load_shards(path)
            return state | (load((path / LOOP_FILE).read_bytes()) if (path / LOOP_FILE).exists() else {})
        with safe_open(path, "pt") as file:
            tensors: Mapping[str, Tensor] = _Stored(file, "" if optimizer else ("weight/", OF_THE_LOOP))
            if path.name == FINAL and not learner.has_adapter:
                with explained("model", folder := path.with_name("model")):
                    last = type(whole_model(learner.model)).from_pretrained(folder, use_safetensors=True)
                tensors = {**tensors, **{f"weight/{name}": x.detach() for name, x in last.named_parameters()}}
            learner.load_state_dict(tensors)
            own = [name for name in tensors if name.startswith(OF_THE_LOOP)]
            return state | {name.removeprefix(OF_THE_LOOP): tensors[name].clone() for name in own}
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit the model: {error}") from error


def go_back_to(checkpoint: Checkpoint, run: Run) -> None:
    """Cuts the logs back, and sets damaged checkpoints aside, or they would count as the newest."""
    for bad, fault in checkpoint.damaged.items():
        aside = bad.with_name(f"{bad.name}.damaged")
        discard(aside)
        bad.rename(aside)
        run.display.warn(f"{fault}; it is now {aside.name}, and the run goes back to {checkpoint.path.name}")
    run.folder.cut_logs(checkpoint.state["log_sizes"])


class _Stored(Mapping[str, Tensor]):
    """The tensors of an open file, each read when it is asked for."""

    def __init__(self, file: Any, prefixes: str | tuple[str, ...]) -> None:
        names = file.keys()
        self._file, self._names = file, dict.fromkeys(name for name in names if name.startswith(prefixes))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        tensor: Tensor = self._file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
