"""A program written against release 0.2.0 keeps working: names and flags may be added, but not changed."""

import importlib
import json

import pytest
from pydantic import TypeAdapter
from released import surface

from fastrl.rewards import load_judge
from fastrl.train import load_config

RELEASED = json.loads(surface.SNAPSHOT.read_text())
BY_PLACE, BY_NAME = ("positional_only", "positional_or_keyword"), ("positional_or_keyword", "keyword_only")


def breaks(old, new):
    """Why a call that fitted the `old` parameters might not fit the `new`, or mean something else."""
    places = [p for p in new if p[1] in BY_PLACE]
    matched = []
    for place, (name, kind, *default) in enumerate(old):
        if kind in BY_PLACE:
            now = places[place] if place < len(places) else None
        elif kind == "keyword_only":
            now = next((p for p in new if p[0] == name), None)
        else:
            now = next((p for p in new if p[1] == kind), None)
        matched.append(now)
        if now is None or (kind in BY_NAME and (now[0] != name or now[1] not in BY_NAME)):
            yield f"{name} is gone, or has moved"
        elif default and now[2:] != default:
            yield f"{name} no longer defaults to {default[0]}"
    for now in new:
        if now not in matched and len(now) == 2 and not now[1].startswith("var"):
            yield f"{now[0]} is new, and has no default"
    if any(p[1] == "var_positional" for p in old) and len(places) > sum(p[1] in BY_PLACE for p in old):
        yield "a new parameter takes what went to *args"


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, d=3, **more: 0, True),
        (lambda b, a=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_an_addition_is_told_from_a_break(new, fits):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert (not [*breaks(old, surface.parameters(new))]) == fits


@pytest.mark.parametrize("module", surface.MODULES)
def test_every_released_name_takes_the_same_arguments(module):
    if (peer := module.removeprefix("fastrl.integrations.")) in ("trl", "torchrl"):
        pytest.importorskip(peer)
    present, faults = surface.names(module), []
    for name, old in RELEASED[module].items():
        if name not in present:
            faults.append(f"{name} is gone")
        elif isinstance(old, list):
            faults += [f"{name}: {why}" for why in breaks(old, present[name] or [])]
        elif isinstance(old, dict):
            if old["default"] not in ("required", present[name]["default"]):
                faults.append(f"{name} no longer defaults to {old['default']}")
            config, key = name.split(".")
            field = getattr(importlib.import_module(module), config).model_fields[key]
            for choice in old["choices"]:
                assert TypeAdapter(field.annotation).validate_python(choice) == choice
    assert faults == []


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_every_released_flag_takes_the_same_values(command):
    present = surface.flags(command)
    released = RELEASED[f"fastrl {command}"]
    assert released.keys() - present.keys() == set()
    for flag, old in released.items():
        new = present[flag]
        assert new["values"] == old["values"], flag
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"] or ["anything"]), flag
    required = [{flag for flag, x in flags.items() if x["required"]} for flags in (present, released)]
    assert required[0] <= required[1]


@pytest.mark.parametrize(
    "recipe", ["addition", "calculator", "continual", "guess-number", "length-bias", "mtpo", "rlhf", "sea"]
)
def test_every_released_recipe_loads(recipe):
    assert load_config(recipe).steps > 0


@pytest.mark.parametrize("name", ["fastrl.envs.games.menu:prefer", "fastrl.envs.games.teacher:prefer"])
def test_the_judges_that_configs_and_labels_name_keep_their_names(name):
    assert load_judge(name).source == name
