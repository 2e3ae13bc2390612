"""Sharded tensors on disk: torch.distributed.checkpoint, in its safetensors storage, which has no pickle.

It is imported on use, as it takes a second and most runs have no shards.
"""

import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor


def write(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Every rank must call it at once. Each returns some of `checksums(folder)`."""
    import torch.distributed.checkpoint as dcp

    try:
        dcp.save(
            dict(tensors), storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        )
    except dcp.CheckpointException as error:
        raise OSError(_cause(error)) from None
    return checksums(folder, slice(torch.distributed.get_rank(), None, torch.distributed.get_world_size()))


def read(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fills this process's part of each, however many ranks wrote them."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore"):  # that no_dist does what it says
            dcp.load(dict(tensors), storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    except dcp.CheckpointException as error:
        raise ValueError(_cause(error)) from None


def fill(tensor: Any, whole: Tensor) -> None:
    """Copies in `whole`, or this rank's slice of it if `tensor` is sharded."""
    whole = whole.view(tensor.shape)
    if hasattr(tensor, "placements"):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(whole)


def names(folder: Path) -> set[str]:
    found = set()
    for path in _files(folder):
        with safe_open(path, "pt") as file:
            found.update(file.keys())
    return found


def checksums(folder: Path, which: slice = slice(None)) -> dict[str, int]:
    result = {}
    for path in _files(folder)[which]:
        with open(path, "rb") as file:
            result[path.name] = 0
            while block := file.read(1 << 24):
                result[path.name] = zlib.crc32(block, result[path.name])
    return result


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def _cause(error: Any) -> str:
    return str(next(iter(error.failures.values()))[0])
