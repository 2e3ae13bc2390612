"""From a config to the learner, the collector, and the loop of plain reinforcement learning."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fastrl import chat
from fastrl.algorithms import Algorithm, load_algorithm
from fastrl.config.run import RunSettings
from fastrl.config.sampling import SamplingSettings
from fastrl.config.train import TrainConfig
from fastrl.engine import Engine, SamplingParams
from fastrl.learner import Learner, Workload
from fastrl.models.loading import Tokenizer, load_model, require_tokenizer, resolve_device
from fastrl.parallel import Ranks, process_count
from fastrl.parallel.rollouts import SharedCollector
from fastrl.rollout import evaluation
from fastrl.rollout.arena import Limits
from fastrl.rollout.collector import Collector
from fastrl.run.stopping import SIGNALS
from fastrl.train import policy_update
from fastrl.train.loop import Loop, schedule
from fastrl.train.prompts import check_prompts
from fastrl.train.rollouts import HeldOutRewards, ProblemOrder, Rollouts
from fastrl.train.tasks import Task
from fastrl.types import Problem

USUAL_TURNS = 4  # what the memory plan takes an environment's episode to have
MOST_CHARACTERS = 1 << 20
AS_THEY_ARE = {
    *("learning_rate", "weight_decay", "max_grad_norm", "micro_batch_tokens"),
    *("lora_rank", "lora_alpha", "lora_targets", "device", "seed"),
}


def rl_loop(config: TrainConfig, task: Task, algorithm: Algorithm | None = None) -> Loop:
    algorithm = algorithm or load_algorithm(config.algorithm)
    teacher = load_teacher(config) if config.teacher else None  # first, so the policy plans with what is left
    learner, local = load_policy(config, task, **policy_update.learner_options(config, algorithm))
    collector, order = shared(local, learner.ranks), problem_order(config, task)
    return Loop(
        learner,
        Rollouts(order, collector, learner.engine, config.steps, algorithm.sampling_rounds),
        policy_update.PolicyUpdate(learner, config, algorithm, teacher),
        held_out_rewards(config, collector, task.held_out, needs_rewards=bool(task.scorer or task.has_turns)),
        config.steps,
        schedule_of(config, config.steps),
    )


def learner_options(config: RunSettings) -> dict[str, Any]:
    """Every rank holds the whole batch, so that a method's code is that of one process."""
    return config.model_dump(include=AS_THEY_ARE) | {
        "dtype": config.training_precision,
        "activation_checkpointing": config.activation_checkpointing or None,
        "fsdp": config.fsdp and process_count() > 1,
        "reference": False,
        "split_batches": True,
    }


def load_tokenizer(config: Any) -> Tokenizer:
    return configured(config, _tokenizer_of(config.model))


def _tokenizer_of(name: str) -> Tokenizer:
    try:
        return require_tokenizer(name)
    except (OSError, ValueError):
        load_model(name, "auto")  # a wrong name or folder is better explained as the model's fault
        raise


def configured(config: Any, tokenizer: Tokenizer) -> Tokenizer:
    return chat.configure(tokenizer, config.chat_template_file, config.chat_template_kwargs)


def load_learner(config: RunSettings, tokenizer: Tokenizer | None = None, **options: Any) -> Learner:
    """Unless a workload says otherwise, it is planned for short examples and no sampling."""
    options = learner_options(config) | {"workload": Workload(prompts=0)} | options
    return Learner.from_pretrained(config.model, tokenizer or load_tokenizer(config), **options)


def teacher_tokenizer(config: TrainConfig) -> Tokenizer:
    """The teacher scores the policy's token ids, so each must mean the same to both."""
    name = str(config.teacher)
    tokenizer = _tokenizer_of(name)
    theirs = tokenizer.get_vocab()
    for token, index in sorted(_tokenizer_of(config.model).get_vocab().items(), key=lambda x: x[1]):
        if theirs.get(token) != index:
            found = f"gives it {theirs[token]}" if token in theirs else "does not have it"
            raise ValueError(
                f"the teacher must share the policy's vocabulary: {token!r} is token {index} of "
                f"{config.model}, and {name} {found}"
            )
    return tokenizer


def load_teacher(config: TrainConfig) -> Learner:
    return Learner.from_pretrained(str(config.teacher), teacher_tokenizer(config), **teacher_options(config))


def teacher_options(config: TrainConfig) -> dict[str, Any]:
    kept = ("dtype", "device", "micro_batch_tokens", "reference", "split_batches")
    options = {key: value for key, value in learner_options(config).items() if key in kept}
    return options | {"trainable": False, "temperature": config.temperature}


def longest(tokenizer: Tokenizer, texts: Iterable[Any]) -> int:
    """Estimates, for the memory plan, how many tokens the longest of some texts or conversations has."""
    return len(tokenizer.tokenize(max(map(str, texts), key=len)[:MOST_CHARACTERS], verbose=False))


def longest_prompt(config: TrainConfig, tokenizer: Tokenizer, problems: Sequence[Problem]) -> int:
    return longest(tokenizer, ((config.system_prompt, p.system, p.prompt) for p in problems))


def load_policy(config: TrainConfig, task: Task, **options: Any) -> tuple[Learner, Collector]:
    """Returns a learner, and a collector on its engine."""
    if config.top_k or config.top_p < 1:
        message = "top_k and top_p make the policy that samples differ from the one that is trained"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    tokenizer, problems = load_tokenizer(config), [*task.problems, *task.held_out]
    prompt_tokens = longest_prompt(config, tokenizer, problems)
    workload = workload_of(config, prompt_tokens, task.has_turns, process_count())
    learner = load_learner(config, tokenizer, workload=workload, **sampler_options(config), **options)
    check_prompts(config, learner.engine, problems)
    return learner, make_collector(config, learner.engine, task)


def workload_of(config: TrainConfig, prompt_tokens: int, has_turns: bool, ranks: int) -> Workload:
    turns = min(config.max_turns, USUAL_TURNS) if has_turns else 1
    prompts = math.ceil(config.prompts_per_step / ranks)
    return Workload(prompts, config.group_size, prompt_tokens, config.max_tokens * turns)


def engine_options(config: SamplingSettings) -> dict[str, Any]:
    cache_bytes = None if config.cache_gib is None else int(config.cache_gib * 2**30)
    options = {"dtype": config.dtype, "cache_bytes": cache_bytes, "max_batch": config.max_batch}
    return {name: value for name, value in options.items() if value is not None}


def sampler_options(config: TrainConfig) -> dict[str, Any]:
    """Returns the options of a learner that samples."""
    kept_bytes = None if config.kept_gib is None else int(config.kept_gib * 2**30)
    return {"engine_options": engine_options(config), "kept_bytes": kept_bytes}


def load_engine(config: SamplingSettings) -> Engine:
    """Returns an engine for a model that is not trained in this process."""
    model, device = load_model(config.model, "auto"), resolve_device(config.device)
    return Engine(model, load_tokenizer(config), device=device, consume=True, **engine_options(config))


def make_collector(config: SamplingSettings, engine: Engine, task: Task) -> Collector:
    limits = Limits(config.max_turns, config.env_timeout, config.env_workers)
    collector = Collector(
        engine, task.scorer, config.chat_template, config.system_prompt, task.make_env, limits
    )
    if task.agent is None:
        return collector
    from fastrl.serve.agents import AgentPlayer  # it needs the extra

    player = AgentPlayer(engine, task.agent, limits, config.chat_template, config.system_prompt)
    return replace(collector, player=player)


def shared(collector: Collector, ranks: Ranks) -> SharedCollector:
    return SharedCollector(collector, ranks, SIGNALS.allowed)


def check_ahead(config: TrainConfig, task: Task) -> None:
    """Checks the prompts of RL before an earlier stage spends its time."""
    if task.problems[0].prompt:
        check_prompts(config, load_engine(config), [*task.problems, *task.held_out], ahead=True)


def sampling_params(config: SamplingSettings, samples: int = 1, temperature: float = 1.0) -> SamplingParams:
    shared = {name: getattr(config, name) for name in ("max_tokens", "top_k", "top_p", "seed", "stop")}
    return SamplingParams(n=samples, temperature=temperature, **shared)


def problem_order(config: TrainConfig, task: Task) -> ProblemOrder:
    sampling = sampling_params(config, config.group_size, config.temperature)
    needs_seeds = task.has_turns
    return ProblemOrder(
        task.problems, config.seed, config.prompts_per_step, sampling, needs_seeds, config.data
    )


def held_out_rewards(
    config: TrainConfig,
    collector: evaluation.Collects,
    problems: Sequence[Problem],
    needs_rewards: bool = True,
) -> HeldOutRewards:
    sampling = evaluation.sampling(sampling_params(config), config.eval_samples, config.eval_temperature)
    return HeldOutRewards(collector, problems, sampling, needs_rewards)


def schedule_of(config: RunSettings, steps: int) -> Callable[[int], float]:
    return schedule(config.learning_rate, steps, config.warmup_steps, config.lr_schedule)
