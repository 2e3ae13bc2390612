"""The tokens at which a template ends the assistant's turn."""

import re

from fastrl.chat.template import (
    ANSWER,
    ASKED,
    CALLING,
    QUESTION,
    RETURNED,
    SAID,
    TAG,
    TOOLS,
    VALUE,
    Template,
)


class Endings:
    """A template may end a call, the last reply and an earlier reply each with a token of its own.

    GLM's writes none, and its turn ends at the token that opens the next. Where there is no such token
    either, a turn ends at the tokenizer's end-of-sequence token.
    """

    def __init__(self, template: Template) -> None:
        tokenizer = template.tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._ids = {token.content: i for i, token in added.items() if token.content.strip()}
        self._special = {token.content for token in added.values() if token.special}
        # The token that also ends the reasoning within a turn cannot end the turn.
        self._within = template.after_reasoning
        self._eos, self._after_question = tokenizer.eos_token, self._tag(template.cue.lstrip())
        # After a tool's result, one of Gemma's templates leaves it to the model to open its turn.
        self.header = template.cue.lstrip().removeprefix(self._after_question).lstrip() * bool(
            self._after_question
        )

        last = template.attempt(QUESTION, ANSWER).partition(SAID)[2]
        between = template.attempt(QUESTION, ANSWER, QUESTION).partition(SAID)[2].partition(ASKED)[0]
        written, following = self._first(last, between), self._first(between, between)
        if written:
            self.closing, _, self.trailer = last.partition(written)
        else:
            tag = re.match(rf"\s*(?:{TAG})", last)
            self.closing = tag[0] if tag else ""
            self.trailer = last.removeprefix(self.closing)
        self._reply = written or following
        self._call = self._after_call(template, bool(written)) or self._reply
        self.tokens = {text: self._ids[text] for text in (self._reply, following, self._call) if text}
        self._fallback = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.stop_ids: tuple[int, ...] = tuple(self.tokens.values() if self._reply else self._fallback)

    def split(self, turn: str, calls: bool = False) -> tuple[str, list[int]]:
        """The text of a turn without all from its end-of-turn token on, and that token if there is one."""
        turn = turn.removesuffix(self.trailer)
        for text, token in self.tokens.items():
            if turn.endswith(text):
                return turn.removesuffix(text), [token]
        text = self._call if calls else self._reply
        return turn, [self.tokens[text]] if text else self._fallback

    def _first(self, text: str, between: str) -> str:
        """The end-of-turn token among the tags with which `text` begins."""
        run, rest = [], text.lstrip()
        while tag := self._tag(rest):
            run.append(tag)
            rest = rest.removeprefix(tag).lstrip()
        tokens = [tag for tag in run if tag in self._ids and tag not in self._within]
        if self._eos and self._eos in between and (self._eos in tokens or (not tokens and self._eos in text)):
            return self._eos if self._eos in self._ids else ""
        if self._after_question in tokens and self._after_question in between:
            return self._after_question
        return next((tag for tag in tokens if tag in self._special), tokens[0] if tokens else "")

    def _tag(self, text: str) -> str:
        tag = re.match(TAG, text)
        return max(filter(text.startswith, self._ids), key=len, default=tag[0] if tag else "")

    def _after_call(self, template: Template, written: bool) -> str:
        if not (turn := template.written_call.removesuffix(self.trailer)):
            return ""
        if written:
            return max(filter(turn.endswith, self._ids), key=len, default="")
        answered = template.attempt(QUESTION, CALLING, RETURNED, tools=TOOLS).partition(VALUE)[2]
        return self._first(answered.removeprefix(turn.partition(VALUE)[2]), "")
