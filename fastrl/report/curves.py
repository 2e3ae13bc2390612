"""Metrics as curves of bounded size."""

from collections.abc import Mapping
from typing import Any

from fastrl.report.logs import number

MAX_POINTS = 2000
MAX_CURVES = 300


class Curve:
    """Once it is full, neighbours merge: each point is then the mean of `width` logged values."""

    def __init__(self) -> None:
        self.width, self.last_step = 1, -1.0
        self._sums: list[list[float]] = []  # of steps, of values, and their count

    def add(self, step: float, value: float) -> None:
        sums, self.last_step = self._sums, step
        if len(sums) == MAX_POINTS and sums[-1][2] == self.width:
            sums[:] = [[a + b for a, b in zip(*sums[i : i + 2], strict=True)] for i in range(0, len(sums), 2)]
            self.width *= 2
        if not sums or sums[-1][2] == self.width:
            sums.append([0, 0, 0])
        point = sums[-1]
        point[:] = point[0] + step, point[1] + value, point[2] + 1

    def drawn(self) -> dict[str, Any]:
        total = sum(value for _, value, _ in self._sums)
        return {
            "x": [step / count for step, _, count in self._sums],
            "y": [float(f"{value / count:.6g}") for _, value, count in self._sums],
            "width": self.width,
            "total": total,
            "mean": total / sum(count for _, _, count in self._sums),
        }


class Curves:
    def __init__(self) -> None:
        self._by_name: dict[str, Curve] = {}
        self.overflowed = False

    def add(self, step: float, values: Mapping[str, Any]) -> None:
        """A curve takes one value a step: the first."""
        for name, given in values.items():
            if name == "step" or (value := number(given)) is None:
                continue
            if name not in self._by_name:
                if len(self._by_name) == MAX_CURVES:
                    self.overflowed = True
                    continue
                self._by_name[name] = Curve()
            if step > self._by_name[name].last_step:
                self._by_name[name].add(step, value)

    def drawn(self) -> list[tuple[str, dict[str, Any]]]:
        return [(name, curve.drawn()) for name, curve in self._by_name.items()]


def phases(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Parts of `step_seconds` that add up to it."""
    step, rollout, scoring = (number(metrics.get(f"{n}_seconds")) for n in ("step", "rollout", "scoring"))
    if step is None:
        return {}
    if rollout is None:
        return {"update": step}
    rollout = min(rollout, step)
    if scoring is None:
        return {"rollout": rollout, "update": step - rollout}
    scoring = min(scoring, rollout)
    return {"sampling": rollout - scoring, "scoring": scoring, "update": step - rollout}
