"""A step of `fastrl dpo`."""

import json
import tempfile

from fastrl.bench.players import pairs, task
from fastrl.bench.serving import Turns
from fastrl.train import DpoConfig
from fastrl.train.memory import recycling_memory
from fastrl.train.offline.dpo import DpoLoop


def play(turns: Turns) -> None:
    workload = turns.workload
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file, recycling_memory():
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
        loop = DpoLoop(config)
        # The reference's log-probs of the first pair, and an update on it to allocate the optimiser's state.
        first = loop.examples.kept[0]
        logp = loop.learner.measure(loop.policy.encode(first), workload.new_tokens, reference=True)[0]
        loop.update([first])
        turns.ready({"logp": logp.sum(1).tolist()})
        while True:
            turns.begin()
            if not loop.step()[0]["grad_norm"]:
                raise RuntimeError("the step has no gradient")
            turns.end()
