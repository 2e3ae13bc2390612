"""`train`: reinforcement learning, from a config to a finished run."""

from typing import Any

from fastrl.rollout.episode import MakeEnv
from fastrl.train import distributed, setup, tasks
from fastrl.train.base_loop import BaseLoop
from fastrl.train.config import TrainConfig
from fastrl.train.continual.sequence import train_in_sequence
from fastrl.train.job import run_job
from fastrl.train.judged import setup as judged
from fastrl.train.on_ray import setup as on_ray
from fastrl.train.progress import Display
from fastrl.train.rlhf.chain import train_rlhf
from fastrl.train.run_folder import RunFolder
from fastrl.train.unused import warn_of_unused
from fastrl.train.warm_up import warmed_up


def train(
    config: TrainConfig,
    *,
    rewards: tasks.Rewards = None,
    env: MakeEnv | None = None,
    judge: judged.GivenJudge = None,
    resume: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Runs the job and returns its summary. `rewards`, `env` and `judge` replace those of the config.

    Whatever stops it after the first step, the run is saved, and a note on the exception says where.
    """
    if not isinstance(config, TrainConfig):
        raise TypeError(
            f"config must be a TrainConfig, not {config!r:.80}; load_config reads a recipe or a file"
        )
    config = judged.naming(config, judge)
    make_loop = on_ray.loop_maker(rewards, env) if config.rollout_workers else setup.make_loop
    ranks = distributed.join(config)
    if config.tasks or config.reward_pairs:
        if rewards or env:
            raise ValueError("rewards= and env= cannot replace those of tasks, nor the model of reward_pairs")
        warn_of_unused(config)
        if config.reward_pairs:
            return train_rlhf(config, judge, resume=resume, quiet=quiet)
        return train_in_sequence(config, resume=resume, quiet=quiet)
    config = tasks.naming(config, env)
    task = tasks.make_task(config, rewards, env)
    if rewards and task.scorer:  # or the stored config would claim, and later resume with, another reward
        names = tuple(name + tasks.FROM_PYTHON for name in task.scorer.functions)
        config = config.model_copy(update={"reward": names})
    warn_of_unused(config)

    by_flags = not (rewards or env or judge)
    if ranks:
        from fastrl.train.distributed.launch import train_on_ranks

        return train_on_ranks(ranks, config, task, resume=resume, quiet=quiet, by_flags=by_flags)

    def build(run: RunFolder, display: Display) -> BaseLoop:
        start = warmed_up(config, [task], run, display)
        return make_judged_loop(start, task, run) if make_judged_loop else make_loop(start, task)

    with judged.judging(config, judge) as make_judged_loop:
        return run_job(config, build, resume=resume, quiet=quiet, by_flags=by_flags)
