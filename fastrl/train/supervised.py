"""Learning to imitate: the mean negative log-probability of the action tokens."""

from collections.abc import Sequence

from fastrl.train.updater import Metrics, Updater
from fastrl.types import Trajectory


class SupervisedLearner(Updater):
    def update(self, trajectories: Sequence[Trajectory]) -> Metrics:
        batches = self.pack(trajectories)
        tokens = sum(len(trajectory.logprobs) for trajectory in trajectories)

        def backward() -> dict[str, float]:
            total = 0.0
            for batch in batches:
                loss = -self.forward(batch)[0].sum() / tokens
                loss.backward()
                total += loss.item()
            return {"loss": total}

        return self.descend(backward) | {"trained_tokens": sum(len(batch.tokens) for batch in batches)}
