"""A training step by fastrl."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastrl.bench.players import task
from fastrl.bench.serving import CHECK_TOKENS, Turns
from fastrl.models.loading import load_tokenizer
from fastrl.rewards.scoring import Scorer
from fastrl.train import TrainConfig, setup
from fastrl.train.loop import Loop
from fastrl.train.parts import Batch
from fastrl.train.tasks import Task
from fastrl.types import Problem, Trajectory, Turn


def play(turns: Turns, questions: Sequence[str] = (), **settings: Any) -> None:
    """With `questions`, every step asks those in the chat template, and answers end where they will."""
    workload = turns.workload
    config = TrainConfig(
        model=workload.folder,
        device=workload.device,
        prompts_per_step=workload.prompts,
        group_size=workload.samples,
        max_tokens=workload.new_tokens,
        chat_template=bool(questions),
        learning_rate=task.LEARNING_RATE,
        **dict[str, Any](dtype="float32") | settings,
    )
    problems = [
        Problem(text) for text in questions or task.prompts(workload, load_tokenizer(workload.folder))
    ]
    reward = task.reward(workload, any_length=bool(questions))
    loop: Any = setup.rl_loop(config, Task(problems, [], Scorer([reward]), None))
    loop.source.order.sampling = replace(loop.source.order.sampling, ignore_eos=not questions)
    turns.ready({"logp": _warm_up(loop, workload.prompt_ids(0, 2 * CHECK_TOKENS))})
    tree = workload.prompts * workload.prompt_tokens + workload.sequences * workload.new_tokens
    shares = not (questions or loop.learner.why_not_native)
    while True:
        turns.begin()
        metrics = loop.step().metrics
        if metrics["flat_groups"] or not metrics["grad_norm"]:
            raise RuntimeError("the step left groups out")
        if shares and metrics["trained_tokens"] > 1.05 * tree:
            raise RuntimeError(
                f"the step trained {metrics['trained_tokens']} tokens, and the tree has {tree}"
            )
        turns.end()


def _warm_up(loop: Loop, rows: list[list[int]]) -> list[list[float]]:
    """Scores the second half of each row, and updates on that to allocate the optimiser's state."""
    episodes = [
        Trajectory(row, [Turn(CHECK_TOKENS, len(row), float(i))], [0.0] * CHECK_TOKENS, group=0)
        for i, row in enumerate(rows)
    ]
    logp = loop.learner.logprobs(episodes)
    loop.loss.update(Batch(episodes), task.LEARNING_RATE)
    return logp.tolist()
