"""Describes the public names and flags of the `fastrl` that is installed.

`python surface.py` under release 0.2.0 (50ecc0b) wrote surface.json.
"""

import argparse
import dataclasses
import dis
import importlib
import inspect
import json
import typing
from pathlib import Path
from unittest.mock import patch

from pydantic import BaseModel

import fastrl
from fastrl.cli import main

SNAPSHOT = Path(__file__).with_name("surface.json")
MODULES = [
    "fastrl",
    *(f"fastrl.{name}" for name in ("ops", "train", "envs", "envs.tools", "rewards", "rollout", "report")),
    *(f"fastrl.integrations.{name}" for name in ("trl", "torchrl", "verl", "openrlhf")),
]
COMMANDS = ["train", "eval", "sft", "reward", "dpo", "report", "updates", "bench", "doctor"]
PROTOCOLS = {"__call__", "__len__", "__iter__", "__getitem__", "__contains__", "__enter__", "__exit__"}


def parameters(function):
    """Each as [name, kind], and then its default if it has one."""
    return [
        [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [shown(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def shown(value):
    return "<object>" if " at 0x" in repr(value) else repr(value)


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "fastrl"


def describe(name, thing):
    """By dotted name: the parameters of whatever is called, and None for whatever only has to be there."""
    if not (callable(thing) and is_ours(thing)):
        return {name: None}
    if not inspect.isclass(thing):
        return {name: parameters(thing)}
    if issubclass(thing, BaseModel):
        return {name: None} | {f"{name}.{key}": setting(field) for key, field in thing.model_fields.items()}
    found = {name: None if issubclass(thing, BaseException | str) else parameters(thing)}
    for base in filter(is_ours, reversed(thing.__mro__)):
        members = [*vars(base), *inspect.get_annotations(base)]
        for key in (key for key in members if key in PROTOCOLS or not key.startswith("_")):
            member = getattr(thing, key, None)
            found[f"{name}.{key}"] = (
                parameters(member) if inspect.isroutine(member) and callable(member) else None
            )
    found |= {f"{name}.{key}": None for key in attributes(thing) if f"{name}.{key}" not in found}
    return found


def attributes(kind):
    """Those that its methods set."""
    if dataclasses.is_dataclass(kind):
        return []
    functions = (x for base in filter(is_ours, kind.__mro__) for x in vars(base).values())
    steps = (step for x in filter(inspect.isfunction, functions) for step in dis.get_instructions(x))
    return [step.argval for step in steps if step.opname == "STORE_ATTR" and not step.argval.startswith("_")]


def setting(field):
    literal = typing.get_origin(field.annotation) is typing.Literal
    default = "required" if field.is_required() else repr(field.get_default(call_default_factory=True))
    return {"default": default, "choices": [*typing.get_args(field.annotation)] if literal else []}


def names(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        found |= describe(name, getattr(module, name))
    return found


def flags(command):
    """How many values each flag takes, and which. A positional argument goes by its place."""

    class Found(BaseException):
        pass

    def reveal(parser, *_):
        raise Found(parser)

    try:
        with patch.object(argparse.ArgumentParser, "parse_known_args", reveal):
            main([command, "--help"])
    except Found as found:
        actions = found.args[0]._actions
    places = [action for action in actions if not action.option_strings]
    return {
        flag: {"values": action.nargs, "required": action.required, "choices": [*(action.choices or ())]}
        for action in actions
        for flag in action.option_strings or [f"argument {places.index(action) + 1}"]
    }


def _documented(found):
    """Leaves out attributes that were neither declared nor in the manual: they are a class's own affair."""
    manual = "".join(page.read_text() for page in Path(fastrl.__file__).parents[1].glob("docs/*.md"))
    module, kept = importlib.import_module(found[0]), {}
    for name, value in found[1].items():
        owner, _, key = name.partition(".")
        kind = getattr(module, owner)
        set_only = key and value is None and key in attributes(kind) and not hasattr(kind, key)
        if not set_only or f"{owner.lower()}.{key}" in manual or f"`{key}`" in manual:
            kept[name] = value
    return kept


if __name__ == "__main__":
    surface = {module: _documented((module, names(module))) for module in MODULES}
    surface |= {f"fastrl {command}": flags(command) for command in COMMANDS}
    sections = (
        f"{json.dumps(title)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        + "\n}"
        for title, entries in surface.items()
    )
    SNAPSHOT.write_text("{\n" + ",\n".join(sections) + "\n}\n")
