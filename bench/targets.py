"""What fastrl promises on a CPU."""

from dataclasses import dataclass
from typing import NamedTuple

from fastrl.bench.results import Result
from fastrl.bench.suite import RECIPES

NO_FIGURE = "no figure for"


class Verdict(NamedTuple):
    met: bool
    text: str

    @property
    def measured(self) -> bool:
        return not self.text.startswith(NO_FIGURE)


@dataclass(frozen=True)
class Target:
    """The best rival's figure over the subject's is at least `ratio`."""

    case: str
    rivals: tuple[str, ...]  # contenders; a name also stands for its modes, which follow a comma
    ratio: float
    subject: str = "fastrl"
    figure: str = "seconds"
    needs: str | None = None  # a CPU flag

    def __str__(self) -> str:
        rivals = f"the best of ({', '.join(self.rivals)})" if len(self.rivals) > 1 else self.rivals[0]
        if self.figure == "peak_bytes":
            goal = f"at most {1 / self.ratio:.0%} of the memory of {rivals}"
        elif self.ratio == 1:
            goal = f"no slower than {rivals}"
        elif self.ratio < 1:
            goal = f"within {1 / self.ratio:.3g}x of {rivals}"
        else:
            goal = f"{self.ratio:g}x {rivals}"
        goal += f", with {self.needs}" if self.needs else ""
        return goal if self.subject == "fastrl" else f"{self.subject}: {goal}"

    def judge(self, result: Result) -> Verdict:
        """A target that cannot be measured is not met."""
        if (status := result["contenders"].get(self.subject, {}).get("status")) in ("failed", "disagrees"):
            return Verdict(False, f"{self.subject} {status}")
        subjects = self._figures(result, (self.subject,))
        rivals = self._figures(result, self.rivals)
        if not (subjects and rivals):
            return Verdict(False, f"{NO_FIGURE} {' or '.join(self.rivals) if subjects else self.subject}")
        ours, (theirs, name) = min(subjects)[0], min(rivals)
        met = theirs >= self.ratio * ours
        if self.figure == "peak_bytes":
            return Verdict(met, f"{ours / max(theirs, 1):.1%} of {name}")
        if self.ratio < 1:
            return Verdict(met, f"within {ours / theirs:.2f}x of {name}")
        return Verdict(met, f"{theirs / ours:.2f}x {name}")

    def _figures(self, result: Result, names: tuple[str, ...]) -> list[tuple[float, str]]:
        """Of several modes, the fastest stands for the contender, in memory too."""
        entries, figures = result["contenders"], []
        for name in names:
            modes = [
                (entry["seconds"], mode)
                for mode, entry in entries.items()
                if name in (mode, mode.partition(",")[0]) and entry["status"] == "ok"
            ]
            if modes and self.figure in entries[fastest := min(modes)[1]]:
                figures.append((entries[fastest][self.figure], fastest))
        return figures


TRL, HEADS = ("TRL",), ("TRL", "matmul + log-softmax")
ENGINES = ("llama.cpp", "CTranslate2", "vLLM")
UNROLLED = ("gae", "returns")  # their references are too long to compile at full size

TARGETS = [
    Target("logprobs", TRL, 6),
    Target("logprobs", ("read by torch.sum", "read by torch.dot"), 1 / 1.5),
    Target("logprobs-bfloat16", TRL, 6),
    Target("logprobs-entropy", TRL, 12),
    Target("logprobs-backward", TRL, 3),
    Target("linear-logprobs", HEADS, 1.2),
    Target("linear-logprobs", HEADS, 1, figure="peak_bytes"),
    Target("gae", ("TorchRL loop", "TorchRL vectorised"), 40),
    Target("gae", ("verl",), 40),
    Target("ppo-loss", ("eager PyTorch",), 6),
    Target("sample", ("transformers",), 80),
    Target("generation-standard", ("transformers",), 4),
    Target("generation-standard", ENGINES, 1.3),
    Target("generation-standard", ("fastrl",), 1.7, subject="fastrl int8", needs="VNNI"),
    Target("generation-512", ENGINES, 1.3),
    Target("generation-granite", ("transformers",), 3),
    Target("generation-qwen3.5", ("transformers",), 3),
    Target("generation-fallback", ("transformers",), 1),
    Target("episodes", ("transformers on the history",), 6),
    Target("episodes", ("transformers with its cache",), 2),
    Target("serve", ("Engine.generate",), 0.9),
    Target("agent-episodes", ("as an Env",), 1 / 1.15),
    Target("training-standard", TRL, 4),
    Target("training-standard", TRL, 1 / 0.6, figure="peak_bytes"),
    Target("training-standard", TRL, 2.5, subject="drop-in"),
    Target("training-512", TRL, 7),
    Target("dpo", TRL, 1.5),
    *(
        Target(name, ("torch.compile",), 1)
        for name, recipe in RECIPES.items()
        if recipe.group in ("ops", "small") and name not in UNROLLED
    ),
]


def targets_of(case: str, machine: Result) -> list[Target]:
    return [t for t in TARGETS if t.case == case and (t.needs is None or t.needs in machine["simd"])]
