"""Someone for the policy to talk to."""

from collections.abc import Callable, Sequence
from typing import Any

from fastrl.envs.base import Step, Transform
from fastrl.envs.calls import accepts, asked
from fastrl.envs.chat_env import ChatEnv
from fastrl.envs.transforms.limits import without_thinking
from fastrl.types import Message

CUE = "Begin the conversation."


class Partner(Transform):
    """Plays the user: a list of lines, or a function of the messages, such as a model's sampler.

    The function sees the conversation from its own side, where it is the assistant, and gets a `seed` if it
    takes one. The episode ends when the lines run out, the function returns None, or either side says `stop`.

    It does not see the policy's system prompt, reasoning or tool calls. Where it speaks first, it is told
    "Begin the conversation." `fastrl.rollout.Responder` makes such a function of a model.
    """

    def __init__(
        self,
        speaker: Callable[..., Any] | Sequence[str],
        system_prompt: str | None = None,
        stop: str | None = None,
    ) -> None:
        self.inline = isinstance(speaker, list | tuple) and all(isinstance(line, str) for line in speaker)
        if not self.inline and not callable(speaker):
            raise TypeError(f"a partner is a list of lines or a function of messages, not {speaker!r:.80}")
        self.speaker, self.system_prompt, self.stop = speaker, system_prompt, stop
        self._spoken = 0

    def on_reset(self, chat: ChatEnv) -> None:
        self._spoken = 0
        if not chat.messages or chat.messages[-1]["role"] != "user":
            chat.messages += _joined([], self._speak(chat))

    def on_step(self, chat: ChatEnv, action: str, step: Step) -> Step:
        if isinstance(step.observation, str):
            raise ValueError("a partner cannot join an environment that formats its own context")
        if step.done or _is_tool_output(step.observation):
            return step
        reply = None if self._stops(without_thinking(action)) else self._speak(chat)
        ended = reply is None or self._stops(reply)
        return step._replace(observation=_joined(step.observation, reply), terminated=ended)

    def _stops(self, text: str) -> bool:
        return bool(self.stop and self.stop in text)

    def _speak(self, chat: ChatEnv) -> str | None:
        self._spoken += 1
        if not callable(self.speaker):
            return self.speaker[self._spoken - 1] if self._spoken <= len(self.speaker) else None
        seed = {"seed": chat.random.getrandbits(31)} if accepts(self.speaker, "seed") else {}
        reply = asked(self.speaker, self._view(chat.messages), **seed)
        if not isinstance(reply, str | None):
            raise TypeError(f"the partner must return text, or None to end the episode, not {reply!r:.80}")
        return None if reply is None else without_thinking(reply)

    def _view(self, messages: list[Message]) -> list[Message]:
        """Roles swapped, and without the policy's instructions, thoughts and tool calls."""
        view = []
        for index, message in enumerate(messages):
            if message["role"] == "user":
                view.append({"role": "assistant", "content": message["content"]})
            elif message["role"] == "assistant" and not _is_tool_output(messages[index + 1 : index + 2]):
                view.append({"role": "user", "content": without_thinking(message.get("content") or "")})
        if not view or view[0]["role"] != "user":  # many chat templates insist that the user begins
            view.insert(0, {"role": "user", "content": CUE})
        return [{"role": "system", "content": self.system_prompt}, *view] if self.system_prompt else view


def _is_tool_output(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "tool"


def _joined(messages: list[Message], reply: str | None) -> list[Message]:
    """As one user message with what the environment said, since many templates refuse two in a row."""
    if reply is None:
        return messages
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], {"role": "user", "content": f"{messages[-1]['content']}\n\n{reply}"}]
    return [*messages, {"role": "user", "content": reply}]
