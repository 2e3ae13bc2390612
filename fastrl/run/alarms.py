"""Signs that a run is learning nothing, and what to try."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fastrl.algorithms import ALGORITHMS
from fastrl.config.run import RunSettings
from fastrl.types import Trajectory

WINDOW = 5  # steps that a sign must last
RECOVERY = 2 * WINDOW  # steps without it, after which it is worth a warning again
SOLVED = 0.75  # of the way from the worst reward that an episode has had to the best
UNDERWAY = 0.5  # of the same way: short answers that are mostly right have little entropy left
RISING = 0.05  # of that way, from one window to the next
FALLING = 0.1  # in the share that is cut off, within a window: the model is learning to stop
LARGE_GAP = 0.1  # nats a token; rounding to bfloat16 leaves a few hundredths
LOW_ENTROPY = 0.1  # nats a token ...
COLLAPSE = 0.1  # ... and this share of the run's highest


class Alarms:
    """A model that has solved its task is rightly sure of itself and evenly rewarded: that raises none."""

    def __init__(self, config: RunSettings) -> None:
        algorithm = ALGORITHMS.get(getattr(config, "algorithm", ""))
        self._grouped = algorithm.needs_groups if algorithm else getattr(config, "group_size", 1) > 1
        self._grouped &= getattr(config, "algorithm", "") != "sea"
        self._one_token = getattr(config, "max_tokens", 0) == 1  # which is meant to end every sample
        self._history: deque[Mapping[str, Any]] = deque(maxlen=2 * WINDOW)
        self._worst, self._best, self._peak_entropy = math.inf, -math.inf, 0.0
        self._calm: dict[str, int] = {}  # for each alarm that stands, the steps since its sign was seen

    def check(self, metrics: Mapping[str, Any], trajectories: Sequence[Trajectory]) -> list[str]:
        """Returns the warnings that this step raises."""
        self._history.append(metrics)
        rewards = [reward for trajectory in trajectories if (reward := trajectory.reward) is not None]
        self._worst, self._best = min([self._worst, *rewards]), max([self._best, *rewards])
        signs = {
            "flat": self._flat(),
            "cut off": self._cut_off(),
            "entropy": self._collapsed(),
            "gap": self._gap(),
        }
        raised = [text for name, text in signs.items() if text and name not in self._calm]
        self._calm = {name: steps + 1 for name, steps in self._calm.items() if steps < RECOVERY}
        self._calm |= {name: 0 for name, text in signs.items() if text}
        return raised

    def _flat(self) -> str | None:
        name, flat = ("flat_groups", 1) if self._grouped else ("reward_std", 0)
        if set(self._recent(name)) != {flat} or not self._recent("reward") or self._reached(SOLVED):
            return None
        where, more = (" within any group", ", a larger --group-size") if self._grouped else ("", "")
        return (
            f"rewards have had no variance{where} for {WINDOW} steps, so there is little to learn from. "
            f"Check the reward, or try easier or harder problems{more} or a higher --temperature."
        )

    def _cut_off(self) -> str | None:
        shares = self._recent("truncated")
        if (
            self._one_token
            or not shares
            or min(shares) <= 0.5
            or fmean(shares[:2]) - fmean(shares[-2:]) > FALLING
        ):
            return None
        limits = "--max-tokens or --max-turns" if "turns" in self._history[-1] else "--max-tokens"
        return (
            f"most samples are cut off: {fmean(shares):.0%} in the last {WINDOW} steps. "
            f"Try a higher {limits}, a --stop string, or a prompt that asks for less."
        )

    def _collapsed(self) -> str | None:
        if not (entropies := self._recent("entropy")):
            return None
        self._peak_entropy = max(self._peak_entropy, *entropies)
        if max(entropies) >= min(LOW_ENTROPY, COLLAPSE * self._peak_entropy):
            return None
        if self._reached(UNDERWAY) or self._rising():
            return None
        return (
            f"entropy has collapsed from {self._peak_entropy:.2f} to {abs(fmean(entropies)):.3f} nats and "
            "the reward is not rising. Try a lower --learning-rate, a --kl-coef or a higher --temperature."
        )

    def _gap(self) -> str | None:
        gaps = self._recent("sampler_gap")
        if not gaps or min(gaps) <= LARGE_GAP:
            return None
        stale = ", a lower --max-staleness" if any(self._recent("staleness")) else ""
        return (
            f"log-probs in the sampler are {fmean(gaps):.2f} nats a token from the learner's, so the policy "
            f"that samples is not the one that is trained. Try a more precise --dtype{stale} "
            "or no --top-k and --top-p."
        )

    def _reached(self, share: float) -> bool:
        rewards, span = self._recent("reward"), self._best - self._worst
        return bool(rewards) and span > 0 and fmean(rewards) >= self._worst + share * span

    def _rising(self) -> bool:
        both = self._recent("reward", 2 * WINDOW)
        return bool(both) and fmean(both[WINDOW:]) - fmean(both[:WINDOW]) > RISING * (
            self._best - self._worst
        )

    def _recent(self, name: str, steps: int = WINDOW) -> list[float]:
        """Empty unless each of the last steps has a value."""
        values = [metrics[name] for metrics in list(self._history)[-steps:] if metrics.get(name) is not None]
        return values if len(values) == steps else []
