"""How a setting is declared and checked."""

import difflib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from fastrl.algorithms import Algorithm
from fastrl.data.inline import as_data


class Unused(NamedTuple):
    """A case in which other settings leave a setting with no effect."""

    why: str  # completes the sentence "It has no effect ..."
    holds: Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True)
class Traits:
    """What is known of a setting besides its type, default, limits and help."""

    group: str | None = None  # its heading in --help, if that is not the `topic` of its class
    unused: tuple[Unused, ...] = ()
    may_change: bool = False  # whether a run may be resumed with another value
    whole_run: bool = False  # whether all the tasks of a sequence must share it
    path: bool = False  # whether it takes a Path too, and expands ~


COMMON = "common settings"
ALIASES = {"lr": "learning_rate"}  # for flags and config files
FROM_PYTHON = " (from Python)"  # ends the stored name of what a command cannot load


def by_setting(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the table with its keys, which may be spelt as flags are, turned into names of settings."""
    settings = {}
    for key, value in table.items():
        name = str(key).strip().lower().replace("-", "_")
        if (name := ALIASES.get(name, name)) in settings:
            raise ValueError(f"{name} is set twice")
        settings[name] = value
    return settings


def as_options(value: Any) -> Any:
    """Reads ["high=50", "style=terse"] as a dict. A value is JSON if it can be, and text otherwise."""
    if not isinstance(value, list | tuple):
        return value
    options = {}
    for item in value:
        name, equals, text = str(item).partition("=")
        if not equals or not name:
            raise ValueError(f"expected name=value, not {item!r}")
        try:
            options[name.replace("-", "_")] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            options[name.replace("-", "_")] = text
    return options


Options = Annotated[dict[str, JsonValue], BeforeValidator(as_options)]
Data = Annotated[str, PlainValidator(as_data)]  # a path or a name; in Python also the rows themselves


def setting(default: Any = ..., *unused: Unused, **options: Any) -> Any:
    """Declares a setting. Each option is one of `Traits`, or else one of pydantic's `Field`, such as `ge`."""
    own = {name: options.pop(name) for name in [*options] if name in Traits.__dataclass_fields__}
    field: Any = Field(default, **options)
    field.metadata.append(Traits(unused=unused, **own))
    return field


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    topic: ClassVar[str] = "hardware and memory"

    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", group=COMMON, whole_run=True, path=True)
    """The model is a Hugging Face name or a folder."""
    seed: int = setting(0, ge=0, lt=2**63, group=COMMON, whole_run=True)
    """The seed decides a file's held-out problems, the order of the others, and every sample."""
    device: str = setting("auto", may_change=True, whole_run=True)
    """The device is cpu, cuda or cuda:N; auto takes a GPU if there is one."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ValueError("; ".join(_explain(fault, type(self)) for fault in error.errors())) from None

    def but(self, **changes: Any) -> Self:
        """Returns a copy with these settings replaced. It is checked anew, and its defaults follow them."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("this setting takes a value, not true or false")
        if any(map(_is_code, value if isinstance(value, list | tuple) else [value])):
            raise ValueError(
                "a config holds only what a file can: name it as file.py:NAME, or pass it to train() "
                "as rewards=, env=, agent=, judge= or algorithm="
            )
        is_path = isinstance(value, str | os.PathLike) and traits(cls, name).path
        return os.path.expanduser(value) if is_path else value


def traits(kind: type[Settings], name: str) -> Traits:
    return next((item for item in kind.model_fields[name].metadata if isinstance(item, Traits)), Traits())


def group_of(kind: type[Settings], name: str) -> str:
    declaring = next(base for base in kind.__mro__ if name in base.__annotations__)
    return traits(kind, name).group or getattr(declaring, "topic", COMMON)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, Algorithm)


def _explain(fault: Any, config: type[BaseModel]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        similar = difflib.get_close_matches(ALIASES.get(key, key), config.model_fields, 1)
        return f"unknown setting {key!r}" + (f" (did you mean {similar[0]!r}?)" if similar else "")
    message: str = fault["msg"].removeprefix("Value error, ")
    return f"{key} = {fault['input']!r:.80}: {message[0].lower()}{message[1:]}" if key else message
