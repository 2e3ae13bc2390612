"""Between text and token ids, at the engine's edges."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from fastrl.chat import ChatFormat
from fastrl.models.loading import Tokenizer

_MOST_CHARACTERS_A_TOKEN = 256
_PIECE = 1 << 16  # characters
_TOKENS_AT_A_CUT = 32  # at most, that cutting a text in two adds


def as_batch(prompts: Iterable[Any]) -> list[Any]:
    """A lone string, conversation or list of ids is a batch of one."""
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
    batch = [prompts] if isinstance(prompts, str) else list(prompts)
    return [batch] if batch and isinstance(batch[0], (Mapping, Integral)) else batch


def encode(prompt: Any, tokenizer: Tokenizer | None, vocab: int, context: int) -> list[int]:
    """The ids of a string (as it is), of chat messages (through the chat template) or of a list of ids."""
    prompt = _as_sequence(prompt, "prompt")
    if isinstance(prompt[0], Mapping) and "input_ids" in prompt[0]:
        raise TypeError("a prompt cannot be a tokenizer's whole output: pass its input_ids")
    if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
        chat, is_text = _chat(tokenizer), isinstance(prompt, str)
        if not (is_text or chat.templated):
            raise ValueError("this model has no chat template, so prompts must be strings or token ids")
        text = chat.render(prompt if is_text else list(prompt))
        check_length(text, chat, context)
        if not (prompt := chat.encode(text, rendered=not is_text)):
            raise ValueError("the prompt is empty once tokenised")
    if len(prompt) >= context:
        raise ValueError(
            f"the prompt is too long: {len(prompt)} tokens leave no room in a context of {context}"
        )
    return check_ids(prompt, vocab, "token id")


def continuation(given: Any, tokenizer: Tokenizer | None, vocab: int, context: int) -> list[int]:
    """The ids of a string that follows other tokens, or of a list of ids."""
    given = _as_sequence(given, "continuation")
    if isinstance(given, str):
        check_length(given, chat := _chat(tokenizer), context)
        given = _as_sequence(chat.encode(given, follows=True), "continuation")
    return check_ids(given, vocab, "token id")


def check_length(text: str, chat: ChatFormat, context: int) -> None:
    """Refuses a huge text without tokenising it whole, which takes over a hundred bytes a character."""
    tokens = 0
    for start in range(0, len(text) - _PIECE, _PIECE):
        tokens += len(chat.encode(text[start : start + _PIECE], follows=True)) - _TOKENS_AT_A_CUT
        if tokens > context or len(text) > _MOST_CHARACTERS_A_TOKEN * context:
            raise ValueError(
                f"the prompt is too long: {len(text)} characters, for a context of {context} tokens"
            )


def check_ids(tokens: Sequence[Any], vocab: int, what: str) -> list[int]:
    if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < vocab:  # with no Python loop
        return list(tokens)
    for token in tokens:
        if not isinstance(token, Integral) or isinstance(token, bool):
            raise TypeError(f"a {what} must be an integer, not {token!r:.80}")
        if not 0 <= int(token) < vocab:
            raise ValueError(f"{what} {token} is outside the vocabulary [0, {vocab})")
    return [int(token) for token in tokens]


def _as_sequence(value: Any, what: str) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, bytes):
        kinds = "a string, chat messages" if what == "prompt" else "a string"
        raise TypeError(f"a {what} must be {kinds} or token ids, not {type(value).__name__}")
    if len(value) == 0:
        raise ValueError(f"the {what} is empty")
    return value


def _chat(tokenizer: Tokenizer | None) -> ChatFormat:
    if tokenizer is None:
        raise ValueError("this model has no tokenizer, so prompts must be lists of token ids")
    return ChatFormat.of(tokenizer)
