"""The memory plan of a run, from its config and its models' configs alone."""

import contextlib
from typing import Any

import torch

from fastrl.algorithms import Algorithm, load_algorithm
from fastrl.config.train import TrainConfig
from fastrl.learner.options import Options, sizes_of
from fastrl.learner.plan import Plan, free_memory
from fastrl.parallel import Ranks
from fastrl.train import policy_update, setup


def plan_run(
    config: TrainConfig,
    device: torch.device,
    memory: int,
    prompt_tokens: int,
    ranks: int,
    algorithm: Algorithm | None = None,
) -> Plan:
    """Returns what each of `ranks` devices with `memory` free bytes would do, or raises `DoesNotFit`."""

    def plan(model: str, options: dict[str, Any], free: int) -> Plan:
        del options["device"]
        return Options(**options).plan(sizes_of(model), device, free, ranks)

    if config.teacher:  # it is loaded first
        memory -= plan(config.teacher, setup.teacher_options(config), memory).training["weights"]
    options = setup.learner_options(config)
    if config.algorithm == "sea":
        options["reference"] = True
    elif not config.supervised:
        options |= policy_update.learner_options(config, algorithm or load_algorithm(config.algorithm))
    options["workload"] = setup.workload_of(config, prompt_tokens, bool(config.env or config.agent), ranks)
    options |= setup.sampler_options(config) | {"fsdp": config.fsdp and ranks > 1}
    return plan(config.model, options, memory)


def check_reward_model(model: str, *, device: str, **options: Any) -> None:
    """Raises `DoesNotFit` before a classifier is loaded, as `Learner.from_pretrained` does for a policy."""
    ranks = Ranks.join(device)
    memory = min(ranks.gather(free_memory(ranks.device)))
    with contextlib.suppress(OSError):  # loading says best what is wrong with it
        Options(**options).plan(sizes_of(model, classifier=True), ranks.device, memory, ranks.size)
