"""Evaluating a model, or one before and after training, as a job of its own."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastrl.config.files import load_config, read_config, read_run_config
from fastrl.config.sampling import SamplingSettings
from fastrl.config.train import EvalConfig, TrainConfig
from fastrl.data.problems import hold_out
from fastrl.demos.addition import addition_problems
from fastrl.models.loading import load_tokenizer
from fastrl.rollout import evaluation
from fastrl.rollout.collector import Collector
from fastrl.rollout.episode import MakeEnv
from fastrl.run import folder as run_folder
from fastrl.run.display import Display
from fastrl.run.run import require_one_process
from fastrl.train import probes, setup, tasks
from fastrl.train.exporting import export, is_checkpoint
from fastrl.train.prompts import check_prompts
from fastrl.types import Problem, Trajectory

ENV_EPISODES = 100  # unless a limit is given


def evaluate(
    config: EvalConfig,
    *,
    rewards: tasks.Rewards = None,
    env: MakeEnv | None = None,
    agent: tasks.Agent | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Measures accuracy, pass@k and lengths on `config.data`, held-out seeds, or the built-in sums.

    The probes are under "templates". With a baseline or a run, all that is under "before" and "after".
    """
    require_one_process("fastrl eval")
    if config.out is not None:
        if Path(config.out).exists():
            raise FileExistsError(f"{config.out} exists: choose another --out")
        run_folder.check_writable(Path(config.out).parent)
    config, problems = (config, None) if config.run is None else _as_in_the_run(config, Path(config.run))
    config = tasks.naming(config, env, agent)
    make_env, agent = tasks.env_factory(config, env), tasks.load_agent(config, agent)
    if problems is not None:
        problems = problems[: config.limit]
    elif config.data is not None:
        problems = tasks.file_problems(_with_tokenizer(config), config.data)[: config.limit]
    elif make_env:
        problems = [Problem("")] * (config.limit or ENV_EPISODES)
    else:
        default = load_config()
        problems = addition_problems(config.limit or default.eval_size)[1]
        if "max_tokens" not in config.model_fields_set and not agent:
            config = config.model_copy(update={"max_tokens": default.max_tokens})
    problems = tasks.with_held_out_seeds(problems) if make_env or agent else problems
    scorer = tasks.make_scorer(config, rewards, problems[0])

    with Display(quiet) as display:

        def measure(model: str, **labels: str) -> dict[str, Any]:
            display.activity(f"loading {model}")
            with _as_a_model(model) as folder:
                settings, task = (
                    config.model_copy(update={"model": folder}),
                    tasks.Task([], problems, scorer, make_env, agent),
                )
                collector = setup.make_collector(settings, setup.load_engine(settings), task)
                return _measure(settings, collector, problems, display, labels)

        if config.baseline is None:
            return measure(config.model)
        if not is_checkpoint(config.model):  # a wrong name should not surface after the baseline's episodes
            load_tokenizer(config.model)
        return {
            "before": measure(config.baseline, when="before"),
            "after": measure(config.model, when="after"),
        }


def _with_tokenizer(config: EvalConfig) -> EvalConfig:
    """A checkpoint has the tokenizer of the model that its run began with."""
    if not is_checkpoint(config.model):
        return config
    run = Path(config.model).absolute().parents[1]
    return config.model_copy(update={"model": run_folder.starting_model(run, read_run_config(run).model)})


@contextlib.contextmanager
def _as_a_model(name: str) -> Iterator[str]:
    if not is_checkpoint(name):
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        export(name, Path(folder, "model"))
        yield str(Path(folder, "model"))


def _measure(
    config: EvalConfig,
    collector: Collector,
    problems: Sequence[Problem],
    display: Display,
    labels: dict[str, str],
) -> dict[str, Any]:
    params = evaluation.sampling(setup.sampling_params(config), config.samples, config.temperature)

    def play(collector: Collector, stop: tuple[str, ...] = (), **template: str) -> list[Trajectory]:
        stopping = replace(params, stop=(*params.stop, *stop))
        trajectories = evaluation.episodes(collector, problems, stopping, display.activity)
        if config.out is not None:
            records = (labels | template | run_folder.episode(t) for t in trajectories)
            run_folder.append_lines(Path(config.out), records)
        return trajectories

    templates = probes.templates_for(collector) if config.probes else []
    check_prompts(config, collector.engine, problems)
    for name in templates:
        with probes.under_template(collector, name):
            check_prompts(config.model_copy(update={"chat_template": True}), collector.engine, problems)

    figures = {}
    for name in templates:
        with probes.under_template(collector, name) as templated:
            trajectories = play(templated, probes.TEMPLATES[name].stop, template=name)
            figures[name] = evaluation.summarise(trajectories) | probes.reflection(trajectories)
    if collector.chat and "chat" in figures:  # these were the usual episodes
        usual = {name: value for name, value in figures["chat"].items() if name not in probes.FIGURES}
    else:
        usual = evaluation.summarise(play(collector))
    return {**usual, "templates": figures} if figures else usual


def _as_in_the_run(config: EvalConfig, run: Path) -> tuple[EvalConfig, list[Problem] | None]:
    """Returns the run's settings, but for those given, and its held-out problems if a file holds them."""
    if not run_folder.is_run(run):
        raise FileNotFoundError(f"{run} is not a run folder: it needs config.toml and metrics.jsonl")
    given = {name: getattr(config, name) for name in config.model_fields_set}
    shared = SamplingSettings.model_fields.keys()
    task = {name: given.pop(name) for name in shared - {"model", "seed"} if name in given}
    trained = read_config(TrainConfig, run / "config.toml", task)
    if trained.tasks or trained.judge or trained.reward_pairs:
        raise ValueError(
            f"{run} has several tasks, a judge or a reward model, so --run cannot tell what to measure: "
            "give --baseline and --model instead"
        )
    settings: dict[str, Any] = {name: getattr(trained, name) for name in shared} | {
        "model": run / "model",
        "baseline": run_folder.starting_model(run, trained.model),
        "samples": trained.eval_samples,
        "temperature": trained.eval_temperature,
    }
    if "data" in task:
        return EvalConfig(**settings | given), None
    if trained.eval_data:
        settings["data"] = trained.eval_data
    elif trained.data is None:
        settings["limit"] = trained.eval_size or None
    config = EvalConfig(**settings | given)
    if trained.eval_data or trained.data is None:
        return config, None
    if not trained.eval_size:
        raise ValueError(f"{run} trained on all of {trained.data}: give other problems with --data")
    return config, hold_out(tasks.file_problems(trained, trained.data), trained.eval_size, trained.seed)[1]
