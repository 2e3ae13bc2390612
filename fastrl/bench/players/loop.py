"""A training step by fastrl."""

from dataclasses import replace

import torch

from fastrl.bench.players import task
from fastrl.bench.serving import CHECK_TOKENS, Turns
from fastrl.models.loading import load_tokenizer
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.rewards.scoring import Scorer
from fastrl.train import TrainConfig, setup
from fastrl.train.loop import Loop
from fastrl.train.memory import recycling_memory
from fastrl.train.tasks import Task
from fastrl.types import Problem, Trajectory, Turn


def play(turns: Turns) -> None:
    workload = turns.workload
    config = TrainConfig(
        model=workload.folder,
        device=workload.device,
        dtype="float32",
        prompts_per_step=workload.prompts,
        group_size=workload.samples,
        max_tokens=workload.new_tokens,
        chat_template=False,
        learning_rate=task.LEARNING_RATE,
    )
    problems = [Problem(text) for text in task.prompts(workload, load_tokenizer(workload.folder))]
    with recycling_memory():
        loop = setup.make_loop(config, Task(problems, [], Scorer([task.reward(workload)]), None))
        loop.sampling = replace(loop.sampling, ignore_eos=True)
        turns.ready({"logp": _warm_up(loop, workload.prompt_ids(0, 2 * CHECK_TOKENS))})
        while True:
            turns.begin()
            metrics, _ = loop.step()
            if metrics["flat_groups"] or not metrics["grad_norm"]:
                raise RuntimeError("the step left groups out")
            turns.end()


def _warm_up(loop: Loop, rows: list[list[int]]) -> list[list[float]]:
    """Scores the second half of each row, and updates on that to allocate the optimiser's state."""
    learner, engine = loop.learner, loop.collector.engine
    episodes = [
        Trajectory(row, [Turn(CHECK_TOKENS, len(row), float(i))], [0.0] * CHECK_TOKENS, group=0)
        for i, row in enumerate(rows)
    ]
    (batch,) = pack(episodes, 1 << 20, learner.device)
    with torch.no_grad():
        logp = packed_logprobs(learner.model, batch)[0][torch.tensor(batch.members).argsort()]
    with engine._training(learner.model) as spare:
        learner.update(episodes, spare)
    return logp.tolist()
