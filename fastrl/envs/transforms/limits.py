"""Transforms that bound an episode, or what the policy sees of it."""

from fastrl.envs.base import Step, Transform, check_count
from fastrl.envs.chat_env import ChatEnv
from fastrl.types import Message


class TurnLimit(Transform):
    """Truncates the episode after `turns` actions, tool calls included."""

    inline = True

    def __init__(self, turns: int) -> None:
        self.turns = check_count("the turn limit", turns)

    def on_step(self, chat: ChatEnv, action: str, step: Step) -> Step:
        return step._replace(truncated=True) if chat.turn >= self.turns and not step.done else step


class SlidingWindow(Transform):
    """Shows the opening, which holds the instructions, and the last `turns` actions with their replies."""

    inline = True

    def __init__(self, turns: int) -> None:
        self.turns = check_count("the window", turns)
        self._opening = 0

    def on_reset(self, chat: ChatEnv) -> None:
        self._opening = sum(message["role"] == "assistant" for message in chat.messages)  # worked examples

    def rewrite(self, messages: list[Message]) -> list[Message]:
        actions = [i for i, message in enumerate(messages) if message["role"] == "assistant"][self._opening :]
        if len(actions) <= self.turns:
            return messages
        return messages[: actions[0]] + messages[actions[-self.turns] :]


class DropThinking(Transform):
    """Hides the `<think>` blocks of earlier turns."""

    inline = True

    def rewrite(self, messages: list[Message]) -> list[Message]:
        for message in messages:
            text = message.get("content") or ""
            if message["role"] == "assistant" and "think>" in text:
                message["content"] = without_thinking(text)
        return messages


def without_thinking(text: str) -> str:
    """A template may have opened the first block, and the token limit may have left the last one open."""
    head, *blocks = text.split("<think>")
    return "".join([head.rpartition("</think>")[2], *(b.partition("</think>")[2] for b in blocks)]).strip()
