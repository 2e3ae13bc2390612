"""Several tasks, learnt one after another."""

import json
from typing import Any, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from fastrl.train.settings.base import Settings


class ContinualSettings(Settings):
    tasks: tuple[dict[str, JsonValue], ...] = ()
    """Tasks to learn in turn, for `steps` each: names of environments, or tables (as flags, JSON) of the
    settings in which each differs."""
    supervised: bool = False
    """Learn the tasks from their demonstrations or answers, and not by RL."""
    validation_size: int = Field(default=0, ge=0)
    """Problems of each task that are neither trained on nor held out, for target_score."""
    target_score: float | None = None
    """End a task's stage once its validation score reaches this."""
    target_every: int = Field(default=5, ge=1)
    """Steps between two checks of target_score."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _tables_from_flags(cls, value: Any) -> Any:
        return [_table(task) for task in value] if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _stages_have_tasks(self) -> Self:
        if not self.tasks and (self.supervised or self.validation_size or self.target_score is not None):
            raise ValueError("supervised, validation_size and target_score need tasks")
        if self.target_score is not None and not self.validation_size:
            raise ValueError("target_score is measured on validation problems: set validation_size")
        return self


def _table(task: Any) -> Any:
    if not isinstance(task, str):
        return task
    try:
        return json.loads(task) if task.lstrip().startswith("{") else {"env": task}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a task is not valid JSON: {error}") from None
