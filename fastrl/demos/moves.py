"""Read a move out of whatever a model wrote."""

import re

from fastrl.rewards.extraction import marked_answer

NO_MOVE = -0.1  # the reward for a text with no move in it, which ends the game


def final_part(action: str) -> str:
    """The last \\boxed{}, or else all that follows the reasoning."""
    said = action.rpartition("</think>")[2]
    return marked_answer(said) or said


def last_integer(action: str) -> int | None:
    found = re.findall(r"(?<![\w-])-[0-9]+|[0-9]+", final_part(action))
    return int(found[-1][:100]) if found else None  # int() refuses thousands of digits
