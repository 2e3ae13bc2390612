"""fastrl's environments as a TorchRL `EnvBase`."""

import contextlib
import json
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase, lazy_stack, set_list_to_stack
from torchrl.data import Binary, Composite, NonTensor, Unbounded
from torchrl.data.llm import History
from torchrl.envs import EnvBase
from torchrl.modules.llm import ChatHistory, Text

from fastrl.chat import ChatFormat
from fastrl.chat.folding import tools_in_words
from fastrl.envs import ChatEnv, Step, make
from fastrl.integrations.torchrl._rows import rows_of, stacked
from fastrl.models.loading import Tokenizer

_PADDING = {"role": "<none>", "content": ""}  # TorchRL's chat templates skip such a message


class EnvWrapper(EnvBase):
    """Reads and writes the keys of TorchRL's `ChatEnv`. One step is one turn.

    `env` is a name for `fastrl.envs.make`, a function that makes an environment, or one environment.
    """

    def __init__(
        self,
        env: str | Callable[[], Any] | Any,
        *,
        tokenizer: Tokenizer,
        batch_size: int | Sequence[int] = (1,),
        input_mode: str = "history",
        seed: int | None = None,
    ) -> None:
        shape = torch.Size([batch_size] if isinstance(batch_size, int) else batch_size)
        if min(shape, default=1) < 1:
            raise ValueError(f"batch_size must be positive, not {batch_size}")
        if input_mode not in ("history", "text"):
            raise ValueError(f"input_mode must be 'history' or 'text', not {input_mode!r}")
        super().__init__(batch_size=shape)
        self.input_mode, self.tokenizer = input_mode, tokenizer
        self.chats = [ChatEnv.of(one) for one in _instances(env, math.prod(shape))]
        self._format = ChatFormat.of(tokenizer).for_environments
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._latest = [Step([])] * len(self.chats)
        self._width = 0  # of the histories last given out
        self._set_seed(seed)

        flag = Binary(1, (*shape, 1), dtype=torch.bool)
        observations = {
            input_mode: self._spec("prompt"),
            "scored": flag.clone(),
            "info": NonTensor(shape=shape, example_data={}),
        }
        self.full_observation_spec = Composite(observations, shape=shape)
        self.full_action_spec = Composite({input_mode: self._spec("full")}, shape=shape)
        self.full_reward_spec = Composite(reward=Unbounded((*shape, 1)), shape=shape)
        flags = {name: flag.clone() for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=shape)
        self.is_closed = False

    def _spec(self, part: str) -> Composite:
        if self.input_mode == "text":
            return Text.default_spec(self.batch_size, [part])
        spec = ChatHistory.default_spec(self.batch_size, [part])
        del spec[part]["tool_calls"], spec[part]["tool_responses"]  # both are in the content
        return spec

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = random.Random(seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        chosen = self._chosen(tensordict, "_reset")
        for index in chosen:
            context, info = self.chats[index].reset(self._seeds.getrandbits(31))
            self._latest[index] = Step(context, None, info=info)
        # TorchRL merges a partial reset into the last observation, whose width must not shrink.
        return self._observed(self._width if len(chosen) < len(self.chats) else 0).exclude("reward")

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        rows, chosen = rows_of(tensordict), self._chosen(tensordict, "_step")
        for index, chat in enumerate(self.chats):
            if index in chosen:
                self._latest[index] = Step(*chat.step(self._action(rows[index])))
            else:
                self._latest[index] = self._latest[index]._replace(reward=None)
        return self._observed(0)

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> Sequence[int]:
        mask = None if tensordict is None else tensordict.get(key, None)
        return range(len(self.chats)) if mask is None else mask.flatten().nonzero()[:, 0].tolist()

    def _action(self, row: TensorDictBase) -> str:
        full = row.get((self.input_mode, "full"), None)
        if full is None:
            raise ValueError(f"the policy wrote no {self.input_mode, 'full'}: is its input_mode the same?")
        if self.input_mode == "text":
            reply = row["text", "full"].removeprefix(row["text", "prompt"])
        else:
            # TransformersWrapper parses its text back into messages, and may find several.
            prompt = row["history", "prompt"]
            reply = full[min(len(prompt), len(full) - 1)].content or ""
            drawn = row.get(("tokens", "response"), None)
            if not reply and drawn is not None and prompt[0].role == _PADDING["role"]:
                reply = self.tokenizer.decode(drawn)  # after a padded history it finds none
        for token in self._special:
            reply = reply.replace(token, "")
        return str(reply)

    @set_list_to_stack(True)
    def _observed(self, width: int) -> TensorDictBase:
        pairs = [(step.observation, chat.tools) for step, chat in zip(self._latest, self.chats, strict=True)]
        if self.input_mode == "text":
            prompts = [Text(prompt=self._text(*pair)) for pair in pairs]
        else:
            chats = [_messages(*pair) for pair in pairs]
            self._width = max(width, *map(len, chats))
            padded = ([_PADDING] * (self._width - len(chat)) + chat for chat in chats)
            prompts = [ChatHistory(prompt=lazy_stack([_history(m) for m in chat])) for chat in padded]
        rows = [
            {
                self.input_mode: prompt,
                "reward": torch.tensor([step.reward or 0.0]),
                "scored": torch.tensor([step.reward is not None]),
                "info": NonTensorData(dict(step.info)),
                "done": torch.tensor([step.done]),
                "terminated": torch.tensor([step.terminated]),
                "truncated": torch.tensor([step.truncated]),
            }
            for prompt, step in zip(prompts, self._latest, strict=True)
        ]
        return stacked([TensorDict(row) for row in rows], self.batch_size)

    def _text(self, context: Any, tools: list[dict[str, Any]]) -> str:
        if isinstance(context, str):
            return str(context)
        # A policy tokenises text with special tokens, and the template's start token would be a second one.
        start = self.tokenizer.decode(self.tokenizer("")["input_ids"])
        return self._format.render(context, tools, begun=False).removeprefix(start)

    def close(self, *, raise_if_closed: bool = True) -> None:
        with contextlib.ExitStack() as stack:  # all are closed, even if one raises
            for chat in [] if self.is_closed else self.chats:
                stack.callback(chat.close)
            super().close(raise_if_closed=raise_if_closed)


def _instances(env: Any, count: int) -> list[Any]:
    if isinstance(env, str):
        return [make(env) for _ in range(count)]
    if callable(env):
        return [env() for _ in range(count)]
    if count > 1:
        raise ValueError(f"a batch needs {count} environments: pass a name, or a function that makes one")
    return [env]


def _messages(context: Any, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(context, str):
        raise ValueError("this environment formats its own context: use input_mode='text'")
    return tools_in_words(context, tools)  # a History has no place for schemas


def _history(message: dict[str, Any]) -> History:
    calls = (json.dumps(call.get("function", call)) for call in message.get("tool_calls") or ())
    content = "".join([message.get("content") or "", *(f"<tool_call>{call}</tool_call>" for call in calls)])
    return History(role=message["role"], content=content)
