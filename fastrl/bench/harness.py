"""Runs a case's contenders in turns, and checks that they agree."""

import contextlib
import gc
import math
import os
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Self

import torch

from fastrl.bench import memory
from fastrl.bench.case import Absent, Case, Contender, Outputs, Runner, Settings, Skipped
from fastrl.bench.results import Result, summarize


class Match:
    """Entering warms every contender up; leaving stops them all."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case, self.settings = case, settings
        self.rounds = settings.rounds or (1 if settings.smoke else case.rounds)
        self._runners: dict[str, Runner] = {}
        self._entries: dict[str, dict[str, Any]] = {
            c.name: {"role": c.role, "status": "ok", "samples": [], "flops": c.flops, "bytes": c.bytes}
            for c in case.contenders
        }

    def __enter__(self) -> Self:
        gc.collect()  # the last case's tensors
        memory.return_freed()
        expected: dict[str, Any] = {}
        try:
            for contender in self.case.contenders:
                with self._blaming(contender.name):
                    self._warm_up(contender, expected)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._runners):
            self._retire(name)

    def _warm_up(self, contender: Contender, expected: dict[str, Any]) -> None:
        if any(contender.name.lower().startswith(name.lower()) for name in self.settings.without):
            raise Skipped("left out on request")
        runner = self._runners[contender.name] = contender.start()
        outputs = runner.warm_up()
        if not expected:
            expected.update(outputs)
        elif contender.role != "limit":
            gap = difference(outputs, expected)
            self._entries[contender.name]["difference"] = gap if math.isfinite(gap) else None
            if not gap <= contender.tolerance:
                reason = f"its results differ by {gap:.2g}, and {contender.tolerance:.2g} is allowed"
                self._entries[contender.name].update(status="disagrees", reason=reason)

    def round(self) -> dict[str, float]:
        """Gives each contender that is still in one turn, and returns their times."""
        times = {}
        for name, runner in list(self._runners.items()):
            entry = self._entries[name]
            with self._blaming(name):
                times[name] = runner.turn()
                entry["samples"].append(times[name])
                hurried = self.settings.rounds is None and entry["role"] not in ("fastrl", "limit")
                if hurried and sum(entry["samples"]) > self.case.patience:
                    self._retire(name)
        return times

    def result(self) -> Result:
        """Call it after leaving, when peak memory is known."""
        return {
            "description": self.case.description,
            "notes": self.case.notes,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            **summarize(self._entries),
        }

    def _retire(self, name: str) -> None:
        if runner := self._runners.pop(name, None):
            self._entries[name]["peak_bytes"] = runner.finish()

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        """One contender's trouble goes into its entry, and the others carry on."""
        try:
            yield
        except Exception as error:
            status = {Absent: "absent", Skipped: "skipped"}.get(type(error), "failed")
            reason = str(error).strip().partition("\n")[0][:300]
            if status == "failed":
                reason = f"{type(error).__name__}: {reason}"
                if os.environ.get("FASTRL_TRACEBACK"):
                    traceback.print_exc()
            self._entries[name].update(status=status, reason=reason, samples=[])
            self._retire(name)


def run(case: Case, settings: Settings) -> Result:
    with Match(case, settings) as match:
        for _ in range(match.rounds):
            match.round()
    return match.result()


def difference(outputs: Outputs, expected: Outputs) -> float:
    """The largest error of any output in common, as a share of its largest value. Integers must be equal."""
    gaps = []
    for name in outputs.keys() & expected.keys():
        got, wanted = (torch.as_tensor(side[name]).detach() for side in (outputs, expected))
        if got.shape != wanted.shape:
            gaps.append(math.inf)
        elif not wanted.is_floating_point():
            gaps.append(0.0 if torch.equal(got, wanted) else math.inf)
        else:
            gap = float((got.float() - wanted).abs_().max() / wanted.abs().max().float().clamp(min=1e-30))
            gaps.append(math.inf if math.isnan(gap) else gap)
    return max(gaps, default=math.inf)
