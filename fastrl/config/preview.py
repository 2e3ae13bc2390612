"""The config of `fastrl data`."""

from fastrl.config.base import COMMON, Data, setting
from fastrl.config.offline import SYSTEM_PROMPT
from fastrl.config.prompts import PromptSettings

# The settings that only some commands have.
_TAKEN_BY = {
    "answer_column": ("train", "sft"),
    "chosen_column": ("dpo", "reward"),
    "rejected_column": ("dpo", "reward"),
    "max_length": ("sft", "dpo", "reward"),
    "system_prompt": ("train", "sft", "dpo"),
}


class PreviewConfig(PromptSettings):
    """Show the first examples exactly as they would be trained, and say how all the rows were read."""

    topic = "data"

    data: Data = setting()
    """The rows are in this file, saved data set (FOLDER:SPLIT) or data set on the hub
    (NAME[:CONFIG]:SPLIT)."""
    show: int = setting(3, ge=0, group=COMMON)
    """Print this many examples."""
    prompt_column: str | None = None
    """The prompts are in this column, or in several separated by commas. The usual names need no flag."""
    answer_column: str | None = None
    """The gold answers or the completions are in this column."""
    chosen_column: str | None = None
    """The better answers are in this column."""
    rejected_column: str | None = None
    """The worse answers are in this column."""
    system_prompt: str | None = setting(None, description=SYSTEM_PROMPT)
    max_length: int | None = setting(None, ge=2)
    """A prompt with its answer has at most this many tokens. By default the limit is the model's context."""

    def columns_for(self, command: str) -> dict[str, str | None]:
        """Returns the arguments of that command's reader. A setting that the command lacks is refused."""
        for name, commands in _TAKEN_BY.items():
            if command not in commands and getattr(self, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                raise ValueError(f"fastrl {command} has no {flag}; add --for {' or --for '.join(commands)}")
        given = self.model_dump(exclude_none=True, exclude={"data"})
        return {name: value for name, value in given.items() if name.endswith("_column")}
