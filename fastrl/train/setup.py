"""From a config to the parts of a run."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastrl.engine import Engine, SamplingParams
from fastrl.envs.data.addition import addition_problems
from fastrl.envs.data.problems import hold_out, read_problems
from fastrl.models.loading import Model, load_model, load_tokenizer, resolve_device
from fastrl.rewards.arguments import Batch, TrainerState, select
from fastrl.rewards.loading import load_reward
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.collector import Collector
from fastrl.train.config import EvalConfig, TrainConfig
from fastrl.train.learner import Learner
from fastrl.train.loop import Loop
from fastrl.types import Problem

Config = TrainConfig | EvalConfig
Rewards = Sequence[Callable[..., Any] | str] | None


def split_problems(config: TrainConfig) -> tuple[list[Problem], list[Problem]]:
    """(train, held out)"""
    if config.data is None:
        return addition_problems(config.eval_size)
    problems = file_problems(config, config.data)
    return hold_out(problems, config.eval_size, config.seed) if config.eval_size else (problems, [])


def file_problems(config: Config, path: str) -> list[Problem]:
    return read_problems(path, prompt_column=config.prompt_column, answer_column=config.answer_column)


def make_scorer(config: Config, rewards: Rewards, example: Problem) -> Scorer:
    """A function that needs a column which the data lacks fails here, before anything slow."""
    given = [rewards] if callable(rewards) or isinstance(rewards, str) else rewards or config.reward
    functions = [load_reward(reward) if isinstance(reward, str) else reward for reward in given]
    scorer = Scorer(functions, config.reward_weights, config.reward_timeout)
    arguments = Batch([example], [""], [[]], TrainerState(0, 0)).arguments()
    for name, function in scorer.functions.items():
        if lacking := select(function, arguments)[1]:
            raise ValueError(
                f"reward function {name} needs the column {lacking[0]!r}, and besides `prompts` "
                f"{config.data or 'the built-in task'} has {', '.join(example.columns) or 'none'}"
                + (": name it with --answer-column, or choose a --reward" if lacking[0] == "answer" else "")
            )
    return scorer


def cache_budget(config: Config, model: Model) -> int | None:
    """The engine's own default, half of what is free now, would not fit beside the optimiser's state."""
    if config.cache_gib is not None:
        return int(config.cache_gib * 2**30)
    if not isinstance(config, TrainConfig) or model.device.type != "cuda":
        return None
    torch.cuda.empty_cache()  # or what an earlier run freed would count as taken
    free = torch.cuda.mem_get_info(model.device)[0]
    copies = 4 if config.kl_coef else 3  # the engine's weights, AdamW's two moments, and the reference
    needed = copies * sum(parameter.nbytes for parameter in model.parameters())
    if needed >= free:
        raise ValueError(
            f"training {config.model} needs over {needed / 2**30:.1f} GiB besides its weights, "
            f"but {model.device} has {free / 2**30:.1f} GiB free"
        )
    return (free - needed) // 2


def make_collector(config: Config, model: Model, scorer: Scorer) -> Collector:
    tokenizer = load_tokenizer(config.model)
    if tokenizer is None:
        raise ValueError(f"the folder {config.model} has no tokenizer")
    budget = cache_budget(config, model)
    engine = Engine(
        model, tokenizer, dtype=config.dtype, device=resolve_device(config.device), cache_bytes=budget
    )
    return Collector(engine, scorer, config.chat_template, config.system_prompt)


def sampling_params(config: Config, samples: int, temperature: float | None) -> SamplingParams:
    if temperature is None:
        temperature = 0.0 if samples == 1 else 1.0
    shared = {name: getattr(config, name) for name in ("max_tokens", "top_k", "top_p", "seed", "stop")}
    return SamplingParams(n=samples, temperature=temperature, **shared)


def make_loop(config: TrainConfig, problems: Sequence[Problem], scorer: Scorer) -> Loop:
    if config.top_k or config.top_p < 1:
        message = "top_k and top_p make the policy that samples differ from the one that is trained"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    device = resolve_device(config.device)
    model = load_model(config.model, torch.float32).to(device)  # a step of 1e-6 would vanish in bfloat16
    collector = make_collector(config, model, scorer)
    learner = Learner(
        model, config, autocast=device.type == "cuda" and collector.engine.dtype == torch.bfloat16
    )
    return Loop(collector, learner, problems, sampling_params(config, config.group_size, config.temperature))
