"""What a run is to learn: its problems, environment and reward functions. Nothing here loads the policy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from fastrl.envs import ChatEnv, Tools, TurnLimit, make
from fastrl.envs.base import HELD_OUT_SEEDS
from fastrl.envs.data.addition import addition_problems
from fastrl.envs.data.problems import hold_out, read_problems
from fastrl.rewards.arguments import Batch, TrainerState, select
from fastrl.rewards.loading import load_reward
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.episode import MakeEnv
from fastrl.rollout.workers import within
from fastrl.train.config import TrainConfig
from fastrl.train.settings.sampling import SamplingSettings
from fastrl.types import Problem

FROM_PYTHON = " (from Python)"  # ends the stored name of what a command cannot load

Rewards = Sequence[Callable[..., Any] | str] | None
Config = TypeVar("Config", bound=SamplingSettings)


class Task(NamedTuple):
    problems: Sequence[Problem]
    held_out: Sequence[Problem]
    scorer: Scorer | None
    make_env: MakeEnv | None


def make_task(config: TrainConfig, rewards: Rewards = None, env: MakeEnv | None = None) -> Task:
    make_env = env_factory(config, env)
    held_out: Sequence[Problem] = []
    if config.data is not None:
        problems = file_problems(config, config.data)
        if config.eval_size:
            problems, held_out = hold_out(problems, config.eval_size, config.seed)
    elif make_env:
        problems, held_out = [Problem("")], [Problem("")] * config.eval_size
    else:
        problems, held_out = addition_problems(config.eval_size)
    scorer = make_scorer(config, rewards, problems[0])
    return Task(problems, with_held_out_seeds(held_out) if make_env else held_out, scorer, make_env)


def with_held_out_seeds(problems: Sequence[Problem]) -> list[Problem]:
    """The same for every run, so that any two models meet the same episodes."""
    if len(problems) > HELD_OUT_SEEDS:
        raise ValueError(f"an environment has {HELD_OUT_SEEDS} held-out seeds, not {len(problems)}")
    return [Problem(p.prompt, p.columns, p.source or f"seed {i}", i) for i, p in enumerate(problems)]


def file_problems(config: SamplingSettings, path: str) -> list[Problem]:
    return read_problems(path, prompt_column=config.prompt_column, answer_column=config.answer_column)


def naming(config: Config, env: MakeEnv | None) -> Config:
    """`config`, naming an environment that was given in Python, so that it cannot resume with another."""
    if env is None:
        return config
    if not callable(env):
        raise TypeError("env must be a class or a function that makes an environment: each episode needs one")
    name = getattr(env.func if isinstance(env, functools.partial) else env, "__name__", type(env).__name__)
    reward = config.reward if "reward" in config.model_fields_set else ()
    return config.model_copy(update={"env": name + FROM_PYTHON, "reward": reward})


def env_factory(config: SamplingSettings, given: MakeEnv | None = None) -> MakeEnv | None:
    """One environment is made here, so that a wrong name or option fails before anything slow."""
    if config.env is None:
        return None
    if config.env.endswith(FROM_PYTHON) and given is None:
        raise ValueError(f"the environment {config.env} must be passed as env= in Python, or named by --env")
    bare = functools.partial(given or functools.partial(make, config.env), **config.env_args)

    def make_env() -> ChatEnv:
        # As a transform, the limit lets a reward for the end of the episode be paid.
        env = ChatEnv(bare(), config.system_prompt).append_transform(TurnLimit(config.max_turns))
        return env.append_transform(Tools(*config.tools)) if config.tools else env

    try:
        trial = make_env()
    except (ValueError, ImportError):
        raise
    except (Exception, SystemExit) as error:
        raise ValueError(f"making environment {config.env} raised {type(error).__name__}: {error}") from error
    within(config.env_timeout, trial.close)  # as after an episode, a failure to close costs nothing
    if config.data is not None and not trial.takes_problems:
        raise ValueError(f"environment {config.env} cannot use --data: its reset() takes no `problem`")
    return make_env


def make_scorer(config: SamplingSettings, rewards: Rewards, example: Problem) -> Scorer | None:
    """A function that needs a column which the data lacks fails here, before anything slow."""
    given = [rewards] if callable(rewards) or isinstance(rewards, str) else rewards or config.reward
    if not given and (config.env or getattr(config, "judge", None)):
        return None
    functions = [
        load_reward(reward, config.device) if isinstance(reward, str) else reward for reward in given
    ]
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
