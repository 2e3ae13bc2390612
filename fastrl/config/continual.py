"""Several tasks, learnt one after another."""

import json
import os
from typing import Any, Self

from pydantic import field_validator, model_validator

from fastrl.config.base import Settings, Unused, by_setting, setting
from fastrl.data.inline import as_data

NO_TARGET = Unused("without target_score", lambda v: v["target_score"] is None)


class ContinualSettings(Settings):
    topic = "a sequence of tasks"

    tasks: tuple[dict[str, Any], ...] = setting((), whole_run=True)
    """Learn these tasks in turn, for `steps` each. A task is the name of an environment, or a table (as a
    flag, JSON) of the settings in which it differs."""
    supervised: bool = False
    """Learn the tasks from their demonstrations or answers, and not by RL."""
    validation_size: int = setting(0, ge=0)
    """Set aside this many problems of each task for target_score, besides those held out."""
    target_score: float | None = None
    """End a task's stage once its validation score reaches this."""
    target_every: int = setting(5, NO_TARGET, ge=1)
    """Check target_score every so many steps."""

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
    if isinstance(task, str):
        try:
            task = json.loads(task) if task.lstrip().startswith("{") else {"env": task}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"a task is not valid JSON: {error}") from None
    if not isinstance(task, dict):
        return task
    table = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in by_setting(task).items()}
    return table | {
        name: as_data(table[name]) for name in ("data", "eval_data") if table.get(name) is not None
    }
