"""Weights as numpy arrays, which Ray's object store shares without a copy."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops.rounding import narrow

Arrays = dict[str, np.ndarray]


def to_send(learner: Any) -> dict[str, Tensor]:
    """Returns the trained weights. Matrices that an engine would round to bfloat16 are rounded first."""
    halve = learner.engine.dtype == torch.bfloat16 and not learner.has_adapter
    return {
        name: (narrow(weight, name) if halve and weight.dim() > 1 else weight).cpu()
        for name, weight in learner.trained_weights().items()
    }


def as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """numpy has no bfloat16, so those travel as int16."""
    return {
        name: (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy() for name, x in tensors.items()
    }


def as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # that they are read-only
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {name: x.view(torch.bfloat16) if x.dtype == torch.int16 else x for name, x in tensors.items()}
