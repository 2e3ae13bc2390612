"""Examples as the tokens that a model is trained on."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastrl.chat import ChatFormat, Transcript
from fastrl.chat.format import PLAIN_TEMPLATE
from fastrl.data.examples import Example, Examples
from fastrl.data.messages import is_learnt
from fastrl.models.loading import Tokenizer
from fastrl.rewards.answers import Answer, as_messages
from fastrl.rewards.reward_model import cut_left, scored_ids
from fastrl.types import Trajectory


def length_limit(max_length: int | None, context: int, model_name: str) -> int:
    if (max_length or 0) > context:
        message = f"max_length is {max_length}, but {model_name} reads only {context} tokens"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    return min(max_length or context, context)


class PolicyTokens:
    """The examples of at most `limit` tokens, in the very tokens that a policy's rollouts would have.

    A tokenizer that has no chat template is given a plain one if the examples hold conversations.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        examples: Examples,
        limit: int,
        use_template: bool = True,
        system_prompt: str | None = None,
    ) -> None:
        self.tokenizer, self._system_prompt = tokenizer, system_prompt
        use_template = use_template and not examples.running_text
        has_chats = any(isinstance(part, list) for e in examples.kept for part in (e.prompt, *e.answers))
        if use_template and has_chats and not tokenizer.chat_template and tokenizer.eos_token:
            begins = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" * begins + PLAIN_TEMPLATE
        self.format = ChatFormat.of(tokenizer, use_template)

        def contents(example: Example, _: Examples) -> list[list[int] | None]:
            fits = [(t, all(len(ids) <= limit for ids, _ in t.sequences())) for t in self.encode(example)]
            return [trajectory.token_ids if short else None for trajectory, short in fits]

        self.examples = _sifted(examples, self.format.templated, contents)

    def encode(self, example: Example, group: int = 0) -> list[Trajectory]:
        """One for each answer. Its actions are what the assistant says there, and the end of each turn."""
        return [self._recited(example, answer).trajectory(group, True, {}) for answer in example.answers]

    def _recited(self, example: Example, answer: Answer) -> Transcript:
        transcript, prompt, tools = Transcript(self.format), example.prompt, example.tools
        if isinstance(answer, str):
            start = self.tokenizer.bos_token or self.tokenizer.eos_token or "\n"
            context = self.format.problem(prompt, self._system_prompt, tools) if prompt else start
            transcript.recite(context, answer, tools)
            return transcript
        chat = self.format.problem(
            [*(as_messages(prompt, "user") if prompt else ()), *answer], self._system_prompt
        )
        assert isinstance(chat, list)
        for index in range(len(chat) - len(answer), len(chat)):
            if is_learnt(chat[index]):
                transcript.recite(chat[:index], chat[index], tools)
        if not transcript.turns:
            raise ValueError("an answer has no turn of the assistant to learn from")
        return transcript


class RewardTokens:
    """The examples as a reward model reads them. What has over `limit` tokens loses its beginning.

    The tokenizer is changed to match, so that once saved it tells a scorer how the model was trained.
    """

    def __init__(
        self, tokenizer: Tokenizer, examples: Examples, limit: int, use_template: bool = True
    ) -> None:
        self.tokenizer, self._limit = tokenizer, limit
        self.last_ids: set[int] = set()  # the tokens at which a score is read
        tokenizer.model_max_length = limit
        if examples.running_text or not use_template:
            tokenizer.chat_template = None

        def contents(example: Example, account: Examples) -> list[list[int]]:
            rows = self._whole(example)
            if max(map(len, rows)) > limit:
                account.note("shortened", example.source)
            self.last_ids.update(row[-1] for row in rows)
            return [cut_left(row, limit, tokenizer) for row in rows]

        self.examples = _sifted(examples, bool(tokenizer.chat_template), contents)

    def encode(self, example: Example) -> list[list[int]]:
        """The ids of each answer, with its prompt."""
        return [cut_left(row, self._limit, self.tokenizer) for row in self._whole(example)]

    def _whole(self, example: Example) -> list[list[int]]:
        return [
            scored_ids(self.tokenizer, example.prompt, answer, example.tools) for answer in example.answers
        ]


def _sifted(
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
