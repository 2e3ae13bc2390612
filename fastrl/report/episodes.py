"""A logged episode as the page shows it: observations and actions in turn."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fastrl.report.logs import number
from fastrl.report.tokens import Pieces

DRAWN = {"step", "group", "reward", "terminated", "error", "token_ids", "turns", "branches", "logprobs"}
TEXTS = {"prompt", "completion"}  # the tokens say the same, where they can be read
MAX_FACT = 4000  # characters


def shown(episode: Mapping[str, Any], pieces: Pieces) -> dict[str, Any]:
    """A record of another shape raises TypeError, ValueError, LookupError or AttributeError."""
    parts = list(_parts(episode, pieces))
    hidden = DRAWN | {"advantages"} | (TEXTS if parts and pieces.tokenizer else set())
    facts = {name: value for name, value in episode.items() if name not in hidden}
    return {
        "step": episode["step"],
        "group": number(episode.get("group")),
        "reward": number(episode.get("reward")),
        "cut": episode.get("terminated") is False,
        "error": as_text(episode["error"]) if episode.get("error") else None,
        "facts": [(name, as_text(value)) for name, value in flattened(facts) if value not in (None, "", [])],
        "parts": parts,
    }


def _parts(episode: Mapping[str, Any], pieces: Pieces) -> Iterator[dict[str, Any]]:
    ids, branches = [int(token) for token in episode["token_ids"]], episode.get("branches", ())
    logprobs, advantages = episode.get("logprobs", []), episode.get("advantages")
    at = actions = 0
    for turn in [*episode.get("turns", ()), None]:
        start = turn["start"] if turn else len(ids)
        edges = [at, *(branch for branch in branches if at < branch < start), start]
        for begin, end in itertools.pairwise(edges):
            if begin < end:
                yield {"pieces": pieces.of(ids[begin:end]), "branch": begin in branches}
        if turn:
            at, own = turn["end"], slice(actions, actions + turn["end"] - start)
            if not 0 <= start <= at <= len(ids):
                raise ValueError("a turn lies outside the tokens")
            actions = own.stop
            yield {
                "action": True,
                "pieces": pieces.of(ids[start:at]),
                "branch": start in branches,
                "reward": number(turn.get("reward")),
                "version": number(turn.get("policy_version")),
                "logprobs": [*map(number, logprobs[own])],
                "advantages": [*map(number, advantages[own])]
                if isinstance(advantages, list)
                else number(advantages),
            }


def flattened(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Turns one level of tables into dotted names."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value


def as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_FACT else text[:MAX_FACT] + "…"
