"""Conversations as the tokens that a model's own chat template makes of them, and replies read back."""

from fastrl.chat.calls import Call, Malformed, Tools, parse_calls
from fastrl.chat.format import ChatFormat
from fastrl.chat.replies import Reply
from fastrl.chat.settings import configure, with_end_of_turn
from fastrl.chat.transcript import Transcript

__all__ = [
    "Call",
    "ChatFormat",
    "Malformed",
    "Reply",
    "Tools",
    "Transcript",
    "configure",
    "parse_calls",
    "with_end_of_turn",
]
