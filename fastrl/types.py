"""The records that pass between layers: problem -> trajectory -> packed batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]


@dataclass(frozen=True)
class Problem:
    """One row of a data set."""

    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)  # reward functions receive these by name
    source: str = ""  # where it came from, for error messages: "train.csv, line 7"
