"""Ops over [batch, length]: advantages and losses."""

import functools

import torch
from torch import Tensor

from fastrl import ops
from fastrl.bench import limits
from fastrl.bench.case import Case, Outputs, Settings
from fastrl.bench.machine import peer
from fastrl.bench.op import Forward, Op, backward

GAMMA, LAM, CLIP, DUAL_CLIP = 0.99, 0.95, 0.2, 3.0
LONGEST_UNROLLED = 32


def _noise(settings: Settings, count: int, *shape: int) -> list[Tensor]:
    return [torch.randn(shape, device=settings.device) for _ in range(count)]


def _too_long(length: int) -> str | None:
    return f"it would unroll the scan's {length} steps" if length > LONGEST_UNROLLED else None


def _last_step(like: Tensor) -> Tensor:
    done = torch.zeros_like(like, dtype=torch.bool)
    done[:, -1] = True
    return done[..., None]


def gae(settings: Settings, batch: int, length: int) -> Case:
    rewards, values = _noise(settings, 2, batch, length)
    mask = torch.ones_like(rewards)  # verl needs one, and TorchRL cannot skip steps

    def ours(backend: str) -> Outputs:
        advantages, returns = ops.gae(rewards, values, mask, gamma=GAMMA, lam=LAM, backend=backend)
        return {"advantages": advantages, "returns": returns}

    def torchrl(name: str) -> Forward:
        estimate = getattr(peer("torchrl.objectives.value.functional"), name)
        inputs = (values[..., None], values.roll(-1, 1)[..., None], rewards[..., None], _last_step(rewards))

        def forward() -> Outputs:
            advantages, returns = estimate(GAMMA, LAM, *inputs)
            return {"advantages": advantages[..., 0], "returns": returns[..., 0]}

        return forward

    def verl() -> Forward:
        estimate = peer("verl.trainer.ppo.core_algos").compute_gae_advantage_return
        return lambda: {"returns": estimate(rewards, values, mask, GAMMA, LAM)[1]}

    op = Op(settings)
    return Case(
        f"gae [{batch}, {length}], float32",
        [
            *op.ours(ours, _too_long(length)),
            op.peer("TorchRL loop", functools.partial(torchrl, "generalized_advantage_estimate")),
            op.peer("TorchRL vectorised", functools.partial(torchrl, "vec_generalized_advantage_estimate")),
            op.peer("verl", verl),
            *limits.bandwidth(settings, 5 * rewards.nbytes),
        ],
        notes=["verl's time includes whitening the advantages, which its function always does."],
    )


def discounted_returns(settings: Settings, batch: int, length: int) -> Case:
    (rewards,) = _noise(settings, 1, batch, length)

    def ours(backend: str) -> Outputs:
        return {"returns": ops.discounted_returns(rewards, gamma=GAMMA, backend=backend)}

    def torchrl() -> Forward:
        to_go, done = peer("torchrl.objectives.value.functional").reward2go, _last_step(rewards)
        return lambda: {"returns": to_go(rewards[..., None], done, GAMMA)[..., 0]}

    op = Op(settings)
    return Case(
        f"discounted_returns [{batch}, {length}], float32",
        [
            *op.ours(ours, _too_long(length)),
            op.peer("TorchRL", torchrl),
            *limits.bandwidth(settings, 2 * rewards.nbytes),
        ],
    )


def _ragged_mask(like: Tensor) -> Tensor:
    batch, length = like.shape
    lengths = torch.randint(length // 2, length + 1, (batch, 1), device=like.device)
    return (torch.arange(length, device=like.device) < lengths).float()


def ppo_loss(settings: Settings, batch: int, length: int) -> Case:
    old_logp, drift, advantages = _noise(settings, 3, batch, length)
    logp, mask = old_logp + 0.2 * drift + 0.05, _ragged_mask(old_logp)

    def ours(backend: str) -> Outputs:
        result = ops.ppo_loss(
            logp, old_logp, advantages, mask, clip=CLIP, dual_clip=DUAL_CLIP, backend=backend
        )
        return {"loss": result.loss, "clip_fraction": result.clip_fraction, "approx_kl": result.approx_kl}

    def eager() -> Outputs:
        log_ratio, count = logp - old_logp, mask.sum()
        ratio = log_ratio.clamp(-20, 20).exp()
        plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP)
        loss, ceiling = torch.maximum(plain, clipped), -advantages * DUAL_CLIP
        capped = (advantages < 0) & (loss > ceiling)
        return {
            "loss": (torch.where(capped, ceiling, loss) * mask).sum() / count,
            "clip_fraction": ((clipped > plain) * mask).sum() / count,
            "dual_clip_fraction": (capped * mask).sum() / count,
            "approx_kl": -(log_ratio.detach() * mask).sum() / count,
        }

    def verl() -> Forward:
        loss = peer("verl.trainer.ppo.core_algos").compute_policy_loss
        inputs, names = (old_logp, logp, advantages, mask), ("loss", "clip_fraction", "approx_kl")
        return lambda: dict(zip(names, loss(*inputs, CLIP, clip_ratio_c=DUAL_CLIP), strict=False))

    op = Op(settings, backward("loss", None, logp=logp))
    return Case(
        f"ppo_loss [{batch}, {length}], float32, forward, backward and metrics",
        [
            *op.ours(ours),
            op.peer("eager PyTorch", lambda: eager),
            op.peer("verl", verl),
            *limits.bandwidth(settings, 5 * logp.nbytes),
        ],
    )


def value_loss(settings: Settings, batch: int, length: int) -> Case:
    old_values, drift, returns = _noise(settings, 3, batch, length)
    values, mask = old_values + 0.2 * drift, _ragged_mask(old_values)

    def ours(backend: str) -> Outputs:
        result = ops.value_loss(values, old_values, returns, mask, clip=CLIP, backend=backend)
        return {"loss": result.loss, "clip_fraction": result.clip_fraction}

    def verl() -> Forward:
        loss = peer("verl.trainer.ppo.core_algos").compute_value_loss
        names = ("loss", "clip_fraction")
        return lambda: dict(zip(names, loss(values, returns, old_values, mask, CLIP), strict=True))

    op = Op(settings, backward("loss", None, values=values))
    return Case(
        f"value_loss [{batch}, {length}], float32, forward, backward and metrics",
        [*op.ours(ours), op.peer("verl", verl), *limits.bandwidth(settings, 5 * values.nbytes)],
    )
