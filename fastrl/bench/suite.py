"""Every case, by name."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from fastrl.bench import (
    endpoint_cases,
    family_cases,
    logit_cases,
    model_cases,
    paged_cases,
    pair_cases,
    token_cases,
    turn_cases,
)
from fastrl.bench.case import Case, Settings, skip

VOCAB = 151936
SMOKE_SIZES = {"batch": 2, "length": 4, "vocab": 100}


class Recipe(NamedTuple):
    group: str
    make: Callable[..., Case]
    sizes: dict[str, int]
    grown: str | None = None  # the size that is ten times the base case's


def _sizes(batch: int, length: int | None = None, vocab: int | None = None) -> dict[str, int]:
    return {name: size for name, size in zip(SMOKE_SIZES, (batch, length, vocab), strict=True) if size}


def _recipes() -> dict[str, Recipe]:
    logprobs, linear = logit_cases.logprobs, logit_cases.linear_logprobs
    logits, tokens = (_sizes(4, 128, VOCAB), _sizes(2, 16, 1024)), (_sizes(256, 4096), _sizes(8, 16))
    ops: dict[str, tuple[Callable[..., Case], dict[str, int] | None, dict[str, int]]] = {
        "logprobs": (logprobs, *logits),
        "logprobs-bfloat16": (partial(logprobs, dtype=torch.bfloat16), *logits),
        "logprobs-entropy": (partial(logprobs, entropy=True), *logits),
        "logprobs-backward": (partial(logprobs, gradient=True), *logits),
        "linear-logprobs": (linear, _sizes(16, 128, VOCAB), logits[1]),
        "linear-logprobs-entropy": (partial(linear, entropy=True), None, logits[1]),
        "gae": (token_cases.gae, *tokens),
        "returns": (token_cases.discounted_returns, *tokens),
        "ppo-loss": (token_cases.ppo_loss, *tokens),
        "value-loss": (token_cases.value_loss, *tokens),
        "sample": (logit_cases.sample, _sizes(64, vocab=VOCAB), _sizes(4, vocab=1024)),
    }
    recipes = {name: Recipe("ops", make, large) for name, (make, large, _) in ops.items() if large}
    recipes |= {f"{name}-small": Recipe("small", make, small) for name, (make, _, small) in ops.items()}
    recipes["append-kv"] = Recipe("gpu", paged_cases.append_kv, _sizes(256))
    recipes["paged-attention"] = Recipe("gpu", paged_cases.paged_attention, _sizes(256, 256))

    make: Callable[..., Case]
    for group, make in (("generation", model_cases.generation), ("training", model_cases.training)):
        recipes[f"{group}-standard"] = Recipe(group, make, {"length": 128})
        recipes[f"{group}-512"] = Recipe(group, make, {"length": 512})
    for name in family_cases.MODELS:
        make = partial(family_cases.generation, name=name)
        recipes[f"generation-{name}"] = Recipe("families", make, {"length": 128})
    recipes["dpo"] = Recipe("training", pair_cases.dpo, {"length": 192})
    recipes["episodes"] = Recipe("generation", turn_cases.episodes, {})
    recipes["serve"] = Recipe("generation", endpoint_cases.clients, {})
    recipes["agent-episodes"] = Recipe("generation", endpoint_cases.agent_episodes, {})

    bases = {
        "logprobs-backward": _sizes(2, 128, 16384),
        "linear-logprobs": _sizes(2, 64, 16384),
        "gae": _sizes(128, 512),
        "ppo-loss": _sizes(128, 2048),
        "sample": _sizes(8, vocab=16384),
        "generation": _sizes(4, 12),
    }
    for name, sizes in bases.items():
        make = model_cases.generation_alone if name == "generation" else recipes[name].make
        recipes[f"scale-{name}"] = base = Recipe("scaling", make, sizes)
        recipes |= {f"scale-{name}-10x-{size}": base._replace(grown=size) for size in sizes}
    return recipes


RECIPES = _recipes()


def select(patterns: Sequence[str]) -> list[str]:
    """The cases that these names, groups or wildcards mean; all of them for none."""
    chosen = []
    for pattern in patterns or ["*"]:
        found = [n for n, r in RECIPES.items() if pattern == r.group or fnmatch.fnmatchcase(n, pattern)]
        if not found:
            raise ValueError(f"there is no case or group {pattern!r}: `fastrl bench --list` shows them")
        chosen += found
    return list(dict.fromkeys(chosen))


def build(name: str, settings: Settings) -> Case:
    recipe = RECIPES[name]
    sizes = {size: SMOKE_SIZES[size] if settings.smoke else value for size, value in recipe.sizes.items()}
    if recipe.grown:
        sizes[recipe.grown] *= 10
    torch.manual_seed(0)
    case = recipe.make(settings, **sizes)
    if recipe.group != "scaling":
        return case
    uncompiled = skip("compiling for each shape of the scaling cases would take minutes")
    contenders = [replace(c, start=uncompiled) if c.role == "compiled" else c for c in case.contenders]
    return replace(case, contenders=contenders, rounds=min(case.rounds, 5), patience=1)
