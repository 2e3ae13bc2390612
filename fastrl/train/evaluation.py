"""Evaluating a model, as a job of its own."""

from pathlib import Path

from fastrl.envs.data.addition import addition_problems
from fastrl.models.loading import load_model
from fastrl.rollout import evaluation
from fastrl.rollout.episode import MakeEnv
from fastrl.train import run_folder, setup, tasks
from fastrl.train.config import EvalConfig
from fastrl.train.config_files import load_config
from fastrl.train.progress import Display
from fastrl.types import Problem

ENV_EPISODES = 100  # unless a limit is given


def evaluate(
    config: EvalConfig, *, rewards: tasks.Rewards = None, env: MakeEnv | None = None, quiet: bool = False
) -> dict[str, float]:
    """Accuracy, pass@k and lengths on `config.data`, held-out seeds, or the built-in sums."""
    if config.out is not None:
        if Path(config.out).exists():
            raise FileExistsError(f"{config.out} exists: choose another --out")
        run_folder.check_writable(Path(config.out).parent)
    config = tasks.naming(config, env)
    make_env = tasks.env_factory(config, env)
    if config.data is not None:
        problems = tasks.file_problems(config, config.data)[: config.limit]
    elif make_env:
        problems = [Problem("")] * (config.limit or ENV_EPISODES)
    else:
        quick_start = load_config()
        problems = addition_problems(config.limit or quick_start.eval_size)[1]
        if "max_tokens" not in config.model_fields_set:
            config = config.model_copy(update={"max_tokens": quick_start.max_tokens})
    problems = tasks.with_held_out_seeds(problems) if make_env else problems
    scorer = tasks.make_scorer(config, rewards, problems[0])
    with Display(quiet) as display:
        display.activity(f"loading {config.model}")
        collector = setup.make_collector(config, load_model(config.model, "auto"), scorer, make_env)
        setup.check_prompts(collector, problems)
        params = evaluation.sampling(setup.sampling_params(config), config.samples, config.temperature)
        trajectories = evaluation.episodes(collector, problems, params, display.activity)
    if config.out is not None:
        run_folder.append_lines(Path(config.out), map(run_folder.episode, trajectories))
    return evaluation.summarise(trajectories)
