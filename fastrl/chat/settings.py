"""What a run sets on a tokenizer and a model, and saves with them."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastrl.chat.format import OPTIONS, ChatFormat, options_of
from fastrl.chat.template import QUESTION, Tokenizer, warn


def configure(
    tokenizer: Tokenizer,
    template_file: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Gives the tokenizer another chat template, or variables for its template, and returns it.

    Both hold wherever fastrl uses this tokenizer, and are saved with it.
    """
    if template_file is not None:
        try:
            source = Path(template_file).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"chat_template_file {str(template_file)!r} cannot be read: {error}") from None
        tokenizer.chat_template = source
    if options:
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "use_template"}
        if clash := sorted((taken - {"documents"}) & {*options}):
            raise ValueError(f"chat_template_kwargs cannot set {clash[0]!r}: it is no variable of a template")
        if unused := [name for name in options if name not in str(tokenizer.chat_template or "")]:
            warn(f"chat_template_kwargs sets {unused[0]!r}, which the chat template does not use")
        tokenizer.init_kwargs[OPTIONS] = options_of(tokenizer) | dict(options)
    if template_file is not None:
        _check_template(ChatFormat.of(tokenizer), f"chat_template_file {str(template_file)!r}")
    return tokenizer


def with_end_of_turn(eos: int | list[int] | None, tokenizer: Tokenizer | None) -> int | list[int] | None:
    """A generation config's `eos_token_id`, with the tokens added at which the template ends a turn."""
    if tokenizer is None:
        return eos
    own = eos if isinstance(eos, list) else [] if eos is None else [eos]
    missing = [token for token in ChatFormat.of(tokenizer).stop_ids if token not in own]
    return own + missing if missing else eos


def _check_template(chat: ChatFormat, name: str) -> None:
    try:
        shown = chat.templated and QUESTION["content"] in chat.render([QUESTION])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if not shown:
        raise ValueError(f"{name} is no chat template: it does not show the user's message")
    if not any(map(chat.writes, chat.stop_ids)):
        warn(f"{name} ends a turn with no token of this tokenizer, so {chat.tokenizer.eos_token} is added")
