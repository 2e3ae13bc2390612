"""A prompt that is too long is named or skipped at the start, and does not surface hours in."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from fastrl.chat import ChatFormat, configure
from fastrl.config.sampling import SamplingSettings
from fastrl.engine import Engine
from fastrl.engine.text import check_length
from fastrl.models.loading import require_tokenizer
from fastrl.types import Problem


def check_prompts(
    config: SamplingSettings, engine: Engine, problems: Sequence[Problem], *, ahead: bool = False
) -> None:
    """With `ahead` they are for a later engine, whose cache will hold them unless its size is given."""
    if config.agent:  # which need not send a prompt as it stands
        return
    chat, of_context = ChatFormat.of(engine.tokenizer, config.chat_template), engine.context - 1
    most = of_context if ahead and not config.cache_gib else engine.longest_prompt(config.max_tokens)
    long = []
    for problem in filter(lambda problem: problem.prompt, problems):
        with _named(problem):
            if (ids := _ids(config, chat, problem, most)) is None:
                long.append(problem.source or "a problem")
            else:
                engine.encode(ids)
    if not long:
        return
    limit, advice = f"a context of {engine.context} tokens", []
    if most < of_context:
        limit = f"the cache, which has room for {max(most, 0)} tokens besides --max-tokens"
        advice.append("raise --cache-gib")
    if most > 0:
        advice.append(f"skip such rows with --max-prompt-tokens {most}")
    others = f" (as are {len(long) - 1} more, such as {long[1]})" if long[1:] else ""
    raise ValueError(f"{long[0]}: the prompt is too long for {limit}{others}; {', or '.join(advice)}")


def short_enough(config: SamplingSettings, problems: list[Problem]) -> list[Problem]:
    """Returns the problems whose prompts are within `max_prompt_tokens`, if that is set."""
    if (most := config.max_prompt_tokens) is None:
        return problems
    tokenizer = configure(
        require_tokenizer(config.model), config.chat_template_file, config.chat_template_kwargs
    )
    chat, kept, long = ChatFormat.of(tokenizer, config.chat_template), list[Problem](), list[Problem]()
    for problem in problems:
        with _named(problem):
            (long if _ids(config, chat, problem, most) is None else kept).append(problem)
    if long:
        message = f"{len(long)} of {len(problems)} prompts have over {most} tokens, such as {long[0].source}"
        if not kept:
            raise ValueError(f"{message}: raise --max-prompt-tokens")
        warnings.warn(f"fastrl: {message}, and are skipped", RuntimeWarning, stacklevel=2)
    return kept


def _ids(config: SamplingSettings, chat: ChatFormat, problem: Problem, most: int) -> list[int] | None:
    """Returns None if there are more than `most`. A huge prompt is not tokenised whole to find that out."""
    prompt = problem.prompt
    try:
        text = prompt if isinstance(prompt, str) else "".join(str(m.get("content")) for m in prompt)
        check_length(text, chat, most)
    except ValueError:
        return None
    ids = chat.problem_ids(prompt, problem.system or config.system_prompt, problem.tools)
    return ids if len(ids) <= most else None


@contextlib.contextmanager
def _named(problem: Problem) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{problem.source or 'a problem'}: {error}") from None
