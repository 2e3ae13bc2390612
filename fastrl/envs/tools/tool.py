"""A typed Python function, described to a model and guarded against its arguments."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Protocol

import pydantic
from pydantic.json_schema import GenerateJsonSchema

Arguments = dict[str, Any]


class ToolError(ValueError):
    """A failure whose message is written for the model."""


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # JSON Schema
    function: Callable[..., Any]
    validate: Callable[[Arguments], Arguments] = dict
    inline: bool = False  # it can neither wait nor hang, so it needs no thread
    timeout: float | None = None  # seconds, in place of the toolbox's
    probe: Callable[[], Any] | None = None  # raises if the service is down, which is asked after a timeout

    @property
    def schema(self) -> dict[str, Any]:
        """What a chat template takes in `tools=`."""
        described = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": described}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class ToolSet(Protocol):
    """Something that all episodes share, such as a browser."""

    def episode(self) -> AbstractContextManager[list[Tool]]:
        """One episode's tools. Entering must be cheap; leaving releases that episode's state."""


def tool(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    inline: bool = False,
    timeout: float | None = None,
) -> Tool:
    """Make a tool of a function, plain or async, from its type hints and docstring.

    The docstring may be in Google's, Sphinx's or NumPy's style. `inline` promises that it never waits, which
    saves a thread. Lists, dicts and pydantic models are returned to the model as JSON.
    """
    if isinstance(function, Tool):
        name, timeout = name or function.name, timeout or function.timeout
        return replace(function, name=name, inline=inline or function.inline, timeout=timeout)
    if not callable(function) or inspect.isclass(function):
        raise TypeError(f"a tool must be a function, a Tool or a tool set, not {function!r:.80}")
    if inspect.ismethod(function):  # described once for all instances
        description, parameters, validate = _describe_once(function.__func__, bound=True)
    else:
        describe = _describe_once if inspect.isfunction(function) else _describe
        description, parameters, validate = describe(function, bound=False)
    name = name or _name(function)
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"{name!r} cannot name a tool; use tool(function, name=...)")
    return Tool(name, description, parameters, function, validate, inline, timeout)


def _original(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _name(function: Any) -> str:
    return getattr(_original(function), "__name__", type(function).__name__)


def _describe(function: Any, bound: bool) -> tuple[str, dict[str, Any], Callable[[Arguments], Arguments]]:
    try:
        declared = list(inspect.signature(function, eval_str=True).parameters.values())[bound:]
    except NameError as error:
        raise ValueError(f"tool {_name(function)}: a type hint cannot be resolved: {error}") from error
    fixed = getattr(function, "keywords", {})  # what a partial has set is not the model's to change
    declared = [
        p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in fixed
    ]
    description, notes = _read_docstring(
        inspect.getdoc(_original(function)) or "", [p.name for p in declared]
    )
    fields: dict[str, Any] = {}
    for p in declared:
        if p.kind is p.POSITIONAL_ONLY:
            raise ValueError(f"tool {_name(function)}: {p.name} is positional-only, but calls name arguments")
        hint: Any = Any if p.annotation is p.empty else p.annotation
        note: Arguments = {"description": notes[p.name]} if p.name in notes else {}
        # Under an alias, an argument may be called "json" or "_id", as a pydantic field may not.
        hint = Annotated[hint, pydantic.Field(alias=p.name, **note)]
        fields[f"argument_{p.name}"] = (hint, ... if p.default is p.empty else p.default)
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    try:
        model = pydantic.create_model("Arguments", __config__=config, **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except pydantic.PydanticUserError as error:
        raise ValueError(f"tool {_name(function)}: its arguments must be types that JSON can hold") from error

    def validate(arguments: Arguments) -> Arguments:
        try:
            checked = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, e['loc'])):.60}: {e['msg']}" for e in error.errors()[:4])
            takes = ", ".join(p.name for p in declared) or "no arguments"
            raise ToolError(f"bad arguments ({faults}). This tool takes: {takes}.") from None
        return {name: getattr(checked, f"argument_{name}") for name in arguments}

    parameters = {
        "type": "object",
        "properties": schema["properties"],
        "required": schema.get("required", []),
    }
    return description, parameters | ({"$defs": schema["$defs"]} if "$defs" in schema else {}), validate


_describe_once = functools.lru_cache(maxsize=256)(_describe)


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, and every prompt would pay for them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _read_docstring(docstring: str, names: list[str]) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each argument in the Google, Sphinx or NumPy style."""
    sections = r"^(?:(?:Args|Arguments|Parameters|Returns|Raises)(?::|\n-+)$|:(?:param|return|raise))"
    start = match.start() if (match := re.search(sections, docstring, re.M)) else len(docstring)
    notes = {}
    for name in names:
        label = rf"(?:{name} :.*$|(?::param (?:\S+ )?)?{name}(?: \(.*?\))?:)"
        if match := re.search(rf"^( *){label}(.*(?:\n\1 +.*)*)", docstring[start:], re.M):
            notes[name] = " ".join(match[2].split())
    return " ".join(docstring[:start].split()), notes
