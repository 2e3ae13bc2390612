"""Drawing tokens from logits."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends
from fastrl.ops import checks as check
from fastrl.ops._library import define
from fastrl.reference import sample as reference


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws one token from each row of logits[B, V]: (tokens, logp).

    Each setting is a number or one value per row; temperature 0 is greedy. `logp` is under the tempered
    distribution before filtering. Without a seed, torch's global generator supplies one.

    Temperature, top-k, top-p and min-p apply in that order. Tokens with equal logits stand or fall together,
    so a tie at the cut keeps more. With a tensor of [B] seeds, a row's draw does not depend on the rest of
    the batch. The op keeps no state, so pass a new seed at each step.
    """
    check.matrix("logits", logits, "[B, V]")
    if logits.shape[1] == 0:
        raise ValueError(f"logits has shape {list(logits.shape)}; expected [B, V] with V at least 1")
    settings = _settings(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    inputs = (logits.detach(), settings, *_streams(logits, seed))
    chosen = backends.choose("sample", backend, logits)
    if chosen != "reference":
        return _op(*inputs, chosen)
    tokens, logp = reference.sample(*inputs)
    if not torch.compiler.is_compiling():
        _check_drawn(logits, tokens)
    return tokens, logp


def _settings(logits: Tensor, **given: Any) -> Tensor:
    rows, device = logits.shape[0], logits.device
    columns: list[Any] = []
    for name, value in given.items():
        if not isinstance(value, (float, int, Tensor)) and hasattr(value, "tolist"):  # NumPy
            value = value.tolist()
        if isinstance(value, (list, tuple)):
            for entry in value:
                check.number(name, entry, *check.SAMPLING_LIMITS[name])
            value = torch.tensor(value, device=device)
        if not isinstance(value, Tensor):
            if name == "top_k" and isinstance(value, float):
                raise TypeError(f"top_k must be an integer, not {value}")
            columns.append(check.number(name, value, *check.SAMPLING_LIMITS[name]))
            continue
        dtypes = check.INTEGERS if name == "top_k" and rows else check.NUMBERS
        check.tensor(name, value, dtypes, (rows,), (), beside=logits)
        if value.is_cpu and rows and not torch.compiler.is_compiling():
            for extreme in torch.aminmax(value):
                check.number(name, extreme.item(), *check.SAMPLING_LIMITS[name])
        columns.append(value.detach().float().expand(rows))
    if logits.is_cpu and all(isinstance(column, float) for column in columns):
        return torch.tensor(columns, dtype=torch.float32, device=device).expand(rows, 4)
    full = (c if isinstance(c, Tensor) else logits.new_full((rows,), c, dtype=torch.float32) for c in columns)
    return torch.stack(list(full), 1)


def _streams(logits: Tensor, seed: int | Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's (seed, counter). Rows that share a seed differ in the counter."""
    rows, device = logits.shape[0], logits.device
    if seed is None:
        seed = torch.randint(2**63 - 1, (), device=device)
    elif isinstance(seed, (int, Integral)):
        seed = torch.full((), (int(seed) + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)
    elif not isinstance(seed, Tensor):
        raise TypeError(f"seed must be an integer, a tensor or None, not {type(seed).__name__}")
    check.tensor("seed", seed, check.INTEGERS, (rows,), (), beside=logits)
    if seed.dim() == 0:
        return seed.long().expand(rows), torch.arange(rows, device=device)
    return seed.long(), torch.zeros(rows, dtype=torch.int64, device=device)


def _check_drawn(logits: Tensor, tokens: Tensor) -> None:
    if tokens.is_cpu and -1 in (drawn := tokens.tolist()):
        row = drawn.index(-1)
        top = logits[row].max()
        fault = "holds NaN" if top.isnan() else "holds +inf" if top > 0 else "is -inf everywhere"
        raise ValueError(f"row {row} of logits {fault}, so there is no distribution to sample from")


def _outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)


def _run(
    logits: Tensor, settings: Tensor, seeds: Tensor, counters: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    tokens, logp = _outputs(logits)
    per_row = (settings.contiguous(), seeds.contiguous(), counters.contiguous())
    backends.kernels(backend).sample(logits, *per_row, tokens, logp)
    _check_drawn(logits, tokens)
    return tokens, logp


_op = define("sample", _run, _outputs)
