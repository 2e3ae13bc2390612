"""What a run is to learn: its problems, environment or agent, and rewards. Nothing here loads the policy."""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from fastrl.config.base import FROM_PYTHON
from fastrl.config.sampling import SamplingSettings
from fastrl.config.train import TrainConfig
from fastrl.data.problems import hold_out, identity, read_problems
from fastrl.demos.addition import addition_problems
from fastrl.envs import make
from fastrl.envs.base import HELD_OUT_SEEDS
from fastrl.envs.in_worker import EnvInWorker
from fastrl.envs.registry import conversation
from fastrl.rewards.arguments import Batch, TrainerState, select
from fastrl.rewards.loading import load_reward
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.episode import MakeEnv
from fastrl.rollout.workers import within
from fastrl.run.inputs import Inputs
from fastrl.train.prompts import short_enough
from fastrl.types import Problem, Prompt
from fastrl.user_code.importing import import_object, is_import_path
from fastrl.user_code.worker import function_in_worker, worker_of

Rewards = Sequence[Callable[..., Any] | str] | None
Agent = Callable[[Any, Problem], Any]  # is given a fastrl.serve.Endpoint
Config = TypeVar("Config", bound=SamplingSettings)


class Task(NamedTuple):
    problems: Sequence[Problem]
    held_out: Sequence[Problem]
    scorer: Scorer | None
    make_env: MakeEnv | None
    agent: Agent | None = None

    @property
    def has_turns(self) -> bool:
        """Whether an environment or an agent plays the episodes, each from a seed."""
        return bool(self.make_env or self.agent)


def make_task(
    config: TrainConfig, rewards: Rewards = None, env: MakeEnv | None = None, agent: Agent | None = None
) -> Task:
    make_env, agent = env_factory(config, env), load_agent(config, agent)
    held_out: Sequence[Problem]
    if config.data is not None:
        problems, held_out = split(config, file_problems(config, config.data))
    elif make_env:
        if config.eval_data:
            raise ValueError("with an environment, eval_data needs --data: both give it their problems")
        problems, held_out = [Problem("")], [Problem("")] * config.eval_size
    else:
        problems, held_out = addition_problems(config.eval_size)
        held_out = split(config, problems)[1] if config.eval_data else held_out
    scorer = make_scorer(config, rewards, problems[0])
    if scorer and config.eval_data:
        _check_columns(scorer, held_out[0], config.eval_data)
    return Task(
        problems, with_held_out_seeds(held_out) if make_env or agent else held_out, scorer, make_env, agent
    )


def split(config: TrainConfig, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Returns the problems to train on, and those to evaluate on."""
    if not config.eval_data:
        return hold_out(problems, config.eval_size, config.seed) if config.eval_size else (problems, [])
    held_out = file_problems(config, config.eval_data)
    if leaked := leaks(held_out, (problem.prompt for problem in problems)):
        message = f"{len(leaked)} of the prompts of eval_data are also trained on, such as {leaked[0]}"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    return problems, held_out


def leaks(held_out: Sequence[Problem], trained: Iterable[Prompt]) -> list[str]:
    """Returns the sources of the held-out problems whose prompts are also trained on."""
    seen = {ascii(identity(prompt)) for prompt in trained}
    return [problem.source for problem in held_out if ascii(identity(problem.prompt)) in seen]


def describe(config: TrainConfig, task: Task) -> str:
    built_in = "generated film reviews" if config.reward_pairs else "generated sums"
    name = " on ".join(filter(None, [config.env, config.data])) or built_in
    name = f"{config.agent} on {name}" if config.agent else name
    size = f"{len(task.problems)} problems" if task.problems[0].prompt else "a new seed for each problem"
    return f"{name}: {size}, and {len(task.held_out)} held out"


def with_held_out_seeds(problems: Sequence[Problem]) -> list[Problem]:
    """The seeds are the same for every run, so that any two models meet the same episodes."""
    if len(problems) > HELD_OUT_SEEDS:
        raise ValueError(f"an environment has {HELD_OUT_SEEDS} held-out seeds, not {len(problems)}")
    return [replace(p, source=p.source or f"seed {i}", seed=i) for i, p in enumerate(problems)]


def file_problems(config: SamplingSettings, path: str) -> list[Problem]:
    problems = read_problems(path, prompt_column=config.prompt_column, answer_column=config.answer_column)
    return short_enough(config, problems)


def inputs(config: TrainConfig, task: Task, stage: str = "") -> Inputs:
    """Only the prompts are pinned, as an answer that broke a reward function may be mended."""
    trained, held_out = (f"the prompts in {data}" for data in (config.data, config.eval_data or config.data))
    found = {
        f"{stage}prompts": (trained, (problem.prompt for problem in task.problems)),
        f"{stage}held_out": (held_out, (problem.prompt for problem in task.held_out)),
    }
    return {**found} if config.data or config.eval_data else {}


def naming(config: Config, env: MakeEnv | None, agent: Agent | None = None) -> Config:
    """`config`, naming an environment or agent given in Python, so that it cannot resume with another."""
    if agent is not None:
        if env is not None:
            raise ValueError("give env= or agent=, not both")
        return config.but(agent=_name(agent) + FROM_PYTHON)
    if env is None:
        return config
    if not callable(env):
        raise TypeError("env must be a class or a function that makes an environment: each episode needs one")
    if config.agent is not None:
        raise ValueError(f"env= cannot be used with the agent {config.agent}")
    reward = config.reward if "reward" in config.model_fields_set else ()
    return config.model_copy(update={"env": _name(env) + FROM_PYTHON, "reward": reward})


def _name(given: object) -> str:
    given = given.func if isinstance(given, functools.partial) else given
    return getattr(given, "__name__", type(given).__name__)


def load_agent(config: SamplingSettings, given: Agent | None = None) -> Agent | None:
    """A wrong name or signature, or a missing extra, fails here, before anything slow."""
    if (name := config.agent) is None:
        return None
    importlib.import_module("fastrl.serve")
    if name.endswith(FROM_PYTHON) and given is None:
        raise ValueError(f"the agent {name} must be passed as agent= in Python, or named by --agent")
    if not (name.endswith(FROM_PYTHON) or is_import_path(name)):
        raise ValueError(f"agent {name!r} must be file.py:function or package.module:function")
    agent: Any = (
        given if name.endswith(FROM_PYTHON) else function_in_worker(name) or import_object(name, "agent")
    )
    try:
        inspect.signature(agent).bind("endpoint", "problem")
    except (TypeError, ValueError) as error:
        raise ValueError(f"agent {name} must be a function of (endpoint, problem): {error}") from None
    return cast(Agent, agent)


def env_factory(config: SamplingSettings, given: MakeEnv | None = None) -> MakeEnv | None:
    """One environment is made here, so that a wrong name or option fails before anything slow."""
    if config.env is None:
        return None
    if config.env.endswith(FROM_PYTHON) and given is None:
        raise ValueError(f"the environment {config.env} must be passed as env= in Python, or named by --env")
    bare = functools.partial(given or functools.partial(make, config.env), **config.env_args)
    make_env: Callable[[], Any] = functools.partial(
        conversation, bare, config.system_prompt, config.max_turns, config.tools
    )
    if worker := worker_of(config.env):
        make_env = functools.partial(EnvInWorker, worker, make_env)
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
    if not given and (config.env or config.agent or getattr(config, "judge", None)):
        return None
    if (
        getattr(config, "algorithm", None) == "distill"
        and given == ("math",)
        and "answer" not in example.columns
    ):
        return None  # the default reward would only have been logged
    functions = [
        load_reward(reward, config.device) if isinstance(reward, str) else reward for reward in given
    ]
    scorer = Scorer(functions, config.reward_weights, config.reward_timeout)
    _check_columns(scorer, example, config.data or "the built-in task")
    return scorer


def _check_columns(scorer: Scorer, example: Problem, data: str) -> None:
    arguments = Batch([example], [""], [[]], TrainerState(0, 0)).arguments()
    for name, function in scorer.functions.items():
        if lacking := select(function, arguments)[1]:
            raise ValueError(
                f"reward function {name} needs the column {lacking[0]!r}, and besides `prompts` "
                f"{data} has {', '.join(example.columns) or 'none'}"
                + (": name it with --answer-column, or choose a --reward" if lacking[0] == "answer" else "")
            )
