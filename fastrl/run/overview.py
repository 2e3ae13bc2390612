"""The first lines of a run: what is trained where, its memory plan, and the kernels that it will use."""

from collections import defaultdict

from fastrl.config.run import RunSettings
from fastrl.learner import Learner
from fastrl.models.multimodal import rest_of
from fastrl.ops import backends

TRAINING_OPS = ("tree_attention", "layer", "linear_logprobs")
ENGINE_OPS = ("paged_attention", "sample")


def overview(config: RunSettings, learner: Learner) -> list[str]:
    details = [str(learner.device), str(learner.dtype).removeprefix("torch.")]
    ops = [] if learner.why_not_native else [*TRAINING_OPS]
    if algorithm := getattr(config, "algorithm", None):
        kind = "native engine" if learner.engine.native else "transformers fallback"
        details.append(f"{kind} in {str(learner.engine.dtype).removeprefix('torch.')}")
        ops += ["ppo_loss", *(ENGINE_OPS if learner.engine.native else ())]
    if learner.ranks.size > 1:
        details.append(f"{learner.ranks.size} ranks, each with a {'shard' if learner.sharded else 'copy'}")
    path = f"through transformers, as {learner.why_not_native}" if learner.why_not_native else "native"
    wrapper = rest_of(learner.model).wrapper
    of_a_wrapper = f"; only the language model of {type(wrapper).__name__} is trained" if wrapper else ""
    return [
        f"{config.model} by {algorithm or config.command} ({', '.join(details)})",
        str(learner.plan),
        f"training pass: {path}{of_a_wrapper}",
        *([_kernels(ops, learner.device.type)] if ops else []),
    ]


def _kernels(ops: list[str], device: str) -> str:
    """An op that has not run yet is listed under the backend that it will try first."""
    by_backend, chosen = defaultdict(list), backends.chosen()
    for op in ops:
        usable = (name for name in backends.candidates(op, device) if not backends.obstacle(name, device))
        by_backend[chosen.get(op) or next(usable, "reference")].append(op)
    return "kernels: " + "; ".join(f"{name} for {', '.join(ops)}" for name, ops in by_backend.items())
