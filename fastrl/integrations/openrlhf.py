"""OpenRLHF's functions on fastrl's kernels. `patch()` puts them in the place of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fastrl import ops
from fastrl.integrations._peers import (
    Namespace,
    Patch,
    agrees,
    compare,
    device_for_logits,
    examples,
    installed,
)

__all__ = ["get_advantages_and_returns", "log_probs_from_logits", "patch", "unpatch"]

_patch = Patch("openrlhf")
_undo = contextlib.ExitStack()


def patch() -> None:
    """Makes OpenRLHF use this module's functions, in this process."""
    installed("openrlhf")
    from openrlhf.models import utils
    from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker as Maker

    def check() -> None:
        compare(_as_method, Maker.get_advantages_and_returns, _gae_calls())

    _patch.apply(utils, {log_probs_from_logits: _logits})
    _undo.callback(_patch.undo)
    if agrees("openrlhf", "get_advantages_and_returns", check):
        _undo.callback(setattr, Maker, "get_advantages_and_returns", Maker.get_advantages_and_returns)
        Maker.get_advantages_and_returns = _as_method


def unpatch() -> None:
    """Gives OpenRLHF its own functions back."""
    _undo.close()


def log_probs_from_logits(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
    """log softmax(logits[..., V] / temperature) at labels[...]. The logits are not divided in place."""
    return ops.logprobs(logits, labels, temperature=temperature)


def get_advantages_and_returns(
    values: Tensor, rewards: Tensor, action_mask: Tensor | None, gamma: float, lambd: float
) -> tuple[Tensor, Tensor]:
    """GAE over [B, T], unwhitened. A masked step has no reward and no value, but is still discounted."""
    if action_mask is not None:
        values, rewards = values * action_mask, rewards * action_mask
    return ops.gae(rewards, values, gamma=gamma, lam=lambd)


def _as_method(
    self: Any, values: Tensor, rewards: Tensor, action_mask: Tensor | None, gamma: float, lambd: float
) -> tuple[Tensor, Tensor]:
    return get_advantages_and_returns(values, rewards, action_mask, gamma, lambd)


def _logits() -> Iterator[Namespace]:
    logits, other = (x.to(device_for_logits()) for x in examples(2, 3, 7, count=2))
    yield {"logits": logits, "labels": other.argmax(2), "temperature": 0.7}


def _gae_calls() -> Iterator[Namespace]:
    rewards, values, mask = examples(6, 9, count=3)
    settings = {"action_mask": mask > -0.5, "gamma": 0.9, "lambd": 0.8}
    yield {"self": None, "values": values, "rewards": rewards} | settings
