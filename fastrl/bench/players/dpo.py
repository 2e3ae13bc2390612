"""A step of `fastrl dpo`."""

import json
import tempfile
from typing import Any

from fastrl.bench.players import pairs, task
from fastrl.bench.serving import Turns
from fastrl.train import DpoConfig
from fastrl.train.offline import dpo_loop


def play(turns: Turns) -> None:
    workload = turns.workload
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(pairs.rows(workload), file)
        file.flush()
        config = DpoConfig(
            model=workload.folder,
            data=file.name,
            device=workload.device,
            dtype="float32",
            batch_size=workload.prompts,
            chat_template=False,
            eval_size=0,
            learning_rate=task.LEARNING_RATE,
        )
        loop: Any = dpo_loop(config)
        # The reference's log-probs of the first pair, and an update on it to allocate the optimiser's state.
        first = loop.source.encode(loop.source.examples.kept[:1])
        logp = loop.learner.logprobs(first.episodes, reference=True)
        loop.loss.update(first, config.learning_rate)
        turns.ready({"logp": logp.sum(1).tolist()})
        while True:
            turns.begin()
            if not loop.step().metrics["grad_norm"]:
                raise RuntimeError("the step has no gradient")
            turns.end()
