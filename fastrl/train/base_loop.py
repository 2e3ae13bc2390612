"""What a job needs of any kind of training, to run, log, save and resume it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastrl.models import lora
from fastrl.models.loading import Tokenizer, save_model
from fastrl.train.updater import Metrics, Updater
from fastrl.types import Trajectory

if TYPE_CHECKING:
    from fastrl.train.settings.base import RunSettings

Activity = Callable[[str, int, int], None]  # what is going on, how much of it is done, and of how much
Assessment = dict[str, Any]  # JSON. Under "result", the figures to report; the rest is for `compare`


class BaseLoop(ABC):
    sharded = False  # whether several processes each hold a part of the weights
    torn = False  # whether a step has failed after changing the weights, which then belong to no step

    def __init__(self, learner: Updater, tokenizer: Tokenizer) -> None:
        self.learner, self.tokenizer = learner, tokenizer
        self.config: RunSettings = learner.config
        self.steps_done = 0

    @property
    def steps(self) -> int:
        return self.config.steps

    @abstractmethod
    def describe(self) -> list[str]:
        """Some lines that say what is about to run."""

    @abstractmethod
    def sample(self) -> Any:
        """The next batch. Changes no state, so a step that fails is sampled the same way again."""

    @abstractmethod
    def learn(self, samples: Any) -> tuple[Metrics, list[Trajectory]]:
        """Counts `steps_done` up, and returns the step's metrics and the episodes to log."""

    def step(self) -> tuple[Metrics, list[Trajectory]]:
        return self.learn(self.sample())

    @abstractmethod
    def assess(self, activity: Activity) -> Assessment:
        """How the present weights do on the held-out data."""

    @abstractmethod
    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        """For the summary: `eval_metric`, `eval_before`, `eval_after`, and whatever else it should hold."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the learner's weights and optimiser, as JSON ..."""

    def tensors(self) -> dict[str, Tensor]:
        """... and as tensors."""
        return {}

    @abstractmethod
    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Called once the learner's weights are back. A ValueError says why the run cannot go on."""

    def save_model(self, folder: Path) -> None:
        save_model(self.learner.model, self.tokenizer, folder)

    def save_adapter(self, folder: Path) -> None:
        lora.save_adapter(self.learner.model, folder)

    def everywhere(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(loop, *args)` on the loop of each process of the run."""
        return [function(self, *args)]

    def close(self) -> None:  # noqa: B027
        """Releases whatever runs beside the loop."""
