"""From a config to the engine, the learner and the loop."""

import warnings
from collections.abc import Sequence

import torch

from fastrl.engine import Engine, SamplingParams
from fastrl.models.loading import Model, load_model, require_tokenizer, resolve_device
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.arena import Limits
from fastrl.rollout.collector import Collector
from fastrl.rollout.episode import MakeEnv
from fastrl.train.config import TrainConfig
from fastrl.train.learner import Learner
from fastrl.train.loop import Loop
from fastrl.train.merging_engine import MergingEngine
from fastrl.train.settings.sampling import SamplingSettings
from fastrl.train.tasks import Task
from fastrl.types import Problem


def cache_budget(config: SamplingSettings, model: Model) -> int | None:
    """The engine's own default, half of what is free now, would not fit beside the optimiser's state."""
    if config.cache_gib is not None:
        return int(config.cache_gib * 2**30)
    if not isinstance(config, TrainConfig) or model.device.type != "cuda":
        return None
    torch.cuda.empty_cache()  # or what an earlier run freed would count as taken
    free = torch.cuda.mem_get_info(model.device)[0]
    # The engine's weights, AdamW's two moments, and perhaps the reference.
    copies = 4 if config.kl_coef or config.algorithm == "sea" else 3
    if config.lora_rank:
        copies = 1
    needed = copies * sum(parameter.nbytes for parameter in model.parameters())
    if needed >= free:
        raise ValueError(
            f"training {config.model} needs over {needed / 2**30:.1f} GiB besides its weights, "
            f"but {model.device} has {free / 2**30:.1f} GiB free"
        )
    return (free - needed) // 2


def make_collector(
    config: SamplingSettings, model: Model, scorer: Scorer | None, make_env: MakeEnv | None = None
) -> Collector:
    tokenizer = require_tokenizer(config.model)
    budget = cache_budget(config, model)
    engine = (MergingEngine if isinstance(config, TrainConfig) and config.lora_rank else Engine)(
        model, tokenizer, dtype=config.dtype, device=resolve_device(config.device), cache_bytes=budget
    )
    limits = Limits(config.max_turns, config.env_timeout, config.env_workers)
    return Collector(engine, scorer, config.chat_template, config.system_prompt, make_env, limits)


def check_prompts(collector: Collector, problems: Sequence[Problem]) -> None:
    """A prompt that is too long should not surface hours in."""
    for problem in problems:
        if problem.prompt:
            collector.encode(problem)


def sampling_params(config: SamplingSettings, samples: int = 1, temperature: float = 1.0) -> SamplingParams:
    shared = {name: getattr(config, name) for name in ("max_tokens", "top_k", "top_p", "seed", "stop")}
    return SamplingParams(n=samples, temperature=temperature, **shared)


def load_policy(config: TrainConfig, task: Task, on_cpu: bool = False) -> tuple[Model, Collector, bool]:
    """The model to train, a collector on it, and whether the learner should compute in bfloat16."""
    if config.top_k or config.top_p < 1:
        message = "top_k and top_p make the policy that samples differ from the one that is trained"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    device = resolve_device(config.device)
    model = load_model(config.model, torch.float32)  # a step of 1e-6 would vanish in bfloat16
    model.to("cpu" if on_cpu else device)
    collector = make_collector(config, model, task.scorer, task.make_env)
    check_prompts(collector, [*task.problems, *task.held_out])
    return model, collector, device.type == "cuda" and collector.engine.dtype == torch.bfloat16


def make_loop(config: TrainConfig, task: Task) -> Loop:
    model, collector, autocast = load_policy(config, task)
    sampling = sampling_params(config, config.group_size, config.temperature)
    return Loop(collector, Learner(model, config, autocast), task.problems, sampling, task.held_out)
