"""Examples as the tokens that a model is trained on."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fastrl.envs.data.examples import Example, Examples
from fastrl.models.loading import Model, Tokenizer, context_length, load_model, require_tokenizer
from fastrl.rewards.answers import Answer, as_messages
from fastrl.rollout.chat_format import ChatFormat
from fastrl.rollout.demonstrations import recited
from fastrl.train.offline.config import OfflineSettings
from fastrl.types import Message, Trajectory

# ChatFormat's own lines. Saved with a model that had no template, so that it is prompted as it was trained.
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ m.content + eos_token if m.role == 'assistant' else ' ' + m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def length_limit(config: OfflineSettings, model: Model, tokenizer: Tokenizer) -> int:
    context = context_length(model, tokenizer)
    if (config.max_length or 0) > context:
        message = f"max_length is {config.max_length}, but {config.model} reads only {context} tokens"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    return min(config.max_length or context, context)


def sifted(
    examples: Examples, templated: bool, contents: Callable[[Example, Examples], Sequence[Any]]
) -> Examples:
    """Those that still are of use as tokens. `contents` gives each answer's, or None if it is too long."""
    result = replace(examples, kept=[], noted={reason: [*rows] for reason, rows in examples.noted.items()})
    for example in examples.kept:
        if examples.trimmed and not templated:
            example = replace(example, answers=[_spaced(example, answer) for answer in example.answers])
        try:
            result.add(example, contents(example, result), "too_long")
        except ValueError as error:
            raise ValueError(f"{example.source}: {error}") from None
    return result


def _spaced(example: Example, answer: Answer) -> Answer:
    prompt = example.prompt
    if isinstance(prompt, str) and isinstance(answer, str) and prompt[-1:].strip() and answer[:1].strip():
        return f" {answer}"
    return answer


class Policy:
    """A language model to train, and the examples in the very tokens that its rollouts would have."""

    def __init__(self, config: OfflineSettings, examples: Examples) -> None:
        self.model, self.tokenizer = load_model(config.model, torch.float32), require_tokenizer(config.model)
        tokenizer, use_template = self.tokenizer, config.chat_template and not examples.running_text
        has_chats = any(isinstance(part, list) for e in examples.kept for part in (e.prompt, *e.answers))
        if use_template and has_chats and not tokenizer.chat_template and tokenizer.eos_token:
            begins = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" * begins + PLAIN_TEMPLATE
        self.format, limit = ChatFormat(tokenizer, use_template), length_limit(config, self.model, tokenizer)

        def contents(example: Example, _: Examples) -> list[list[int] | None]:
            fits = [(t, all(len(ids) <= limit for ids, _ in t.sequences())) for t in self.encode(example)]
            return [trajectory.token_ids if short else None for trajectory, short in fits]

        self.examples = sifted(examples, self.format.templated, contents)

    def encode(self, example: Example, group: int = 0) -> list[Trajectory]:
        """One for each answer. Its actions are what the assistant says there, and the end of each turn."""
        return [self._recited(example, answer, group) for answer in example.answers]

    def _recited(self, example: Example, answer: Answer, group: int) -> Trajectory:
        prompt = example.prompt
        if isinstance(prompt, str) and isinstance(answer, str) and not (self.format.templated and prompt):
            start = self.tokenizer.bos_token or self.tokenizer.eos_token or "\n"
            return recited([(prompt or start, (), answer)], self.format, group)
        opening = as_messages(prompt, "user") if prompt else []
        chat = [_calls_as_text(message) for message in opening + as_messages(answer, "assistant")]
        replies = [i for i in range(len(opening), len(chat)) if chat[i]["role"] == "assistant"]
        return recited([(chat[:i], example.tools, chat[i]["content"]) for i in replies], self.format, group)


def _calls_as_text(message: Message) -> Message:
    """As a policy writes them in an environment."""
    if not (calls := message.get("tool_calls")):
        return message
    lines = [message["content"]]
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError(f"a tool call must have a name, unlike {call!r:.60}")
        arguments = function.get("arguments") or {}
        named = {
            "name": function["name"],
            "arguments": json.loads(arguments) if type(arguments) is str else arguments,
        }
        lines.append(f"<tool_call>{json.dumps(named, ensure_ascii=False, default=str)}</tool_call>")
    return {"role": message["role"], "content": "\n".join(filter(None, lines))}
