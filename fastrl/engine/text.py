"""Between text and token ids, at the engine's edges."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from fastrl.models.loading import Tokenizer

_MAX_CHARACTERS_PER_TOKEN = 256  # lets a huge prompt be refused without tokenising it


def as_batch(prompts: Iterable[Any]) -> list[Any]:
    """A lone string, conversation or list of ids is a batch of one."""
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
    batch = [prompts] if isinstance(prompts, str) else list(prompts)
    return [batch] if batch and isinstance(batch[0], (Mapping, Integral)) else batch


def encode(prompt: Any, tokenizer: Tokenizer | None, vocab: int, context: int) -> list[int]:
    """The ids of a string (as it is), of chat messages (through the chat template) or of a list of ids."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise TypeError(f"a prompt must be a string, chat messages or token ids, not {type(prompt).__name__}")
    if len(prompt) == 0:
        raise ValueError("the prompt is empty")
    if isinstance(prompt[0], Mapping) and "input_ids" in prompt[0]:
        raise TypeError("a prompt cannot be a tokenizer's whole output: pass its input_ids")
    if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
        if tokenizer is None:
            raise ValueError("this model has no tokenizer, so prompts must be lists of token ids")
        text = prompt if isinstance(prompt, str) else _render(prompt, tokenizer)
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * context:
            raise ValueError(
                f"the prompt is too long: {len(text)} characters, for a context of {context} tokens"
            )
        text = text.encode(errors="replace").decode()  # tokenizers refuse a lone surrogate
        prompt = tokenizer(text, add_special_tokens=isinstance(prompt, str), verbose=False)["input_ids"]
        if not prompt:
            raise ValueError("the prompt is empty once tokenised")
    if len(prompt) >= context:
        raise ValueError(
            f"the prompt is too long: {len(prompt)} tokens leave no room in a context of {context}"
        )
    check_ids(prompt, vocab, "token id")
    return [int(token) for token in prompt]


def check_ids(tokens: Iterable[Any], vocab: int, what: str) -> None:
    for token in tokens:
        if not isinstance(token, (int, Integral)) or isinstance(token, bool):
            raise TypeError(f"a {what} must be an integer, not {token!r:.80}")
        if not 0 <= int(token) < vocab:
            raise ValueError(f"{what} {token} is outside the vocabulary [0, {vocab})")


def _render(messages: Sequence[Any], tokenizer: Tokenizer) -> str:
    for index, message in enumerate(messages):
        if (
            not isinstance(message, Mapping)
            or "role" not in message
            or not {"content", "tool_calls"} & {*message}
        ):
            raise ValueError(f"message {index} must have a 'role' and a 'content', but is {message!r:.80}")
    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template, so prompts must be strings or token ids")
    try:
        return str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise ValueError(f"the chat template rejects these messages: {error}") from error


def ends_at_stop(drawn: list[int], stop: Sequence[str], tokenizer: Tokenizer) -> bool:
    """Whether the last token completes a stop string, which may end inside that token."""
    reach = 2 + max(len(text.encode(errors="replace")) for text in stop)  # a token is at least a byte
    tail = tokenizer.decode(drawn[-reach:])
    return any(text in tail and text in tokenizer.decode(drawn) for text in stop)


def decode(drawn: list[int], stop: Sequence[str], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return ""
    text: str = tokenizer.decode(drawn, skip_special_tokens=True)
    return text[: min((text.index(string) for string in stop if string in text), default=len(text))]
