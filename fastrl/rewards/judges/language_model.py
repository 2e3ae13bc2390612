"""A language model as the judge. Its verdict is read from log-probabilities, so nothing is sampled."""

import os
import re
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fastrl.chat import ChatFormat
from fastrl.chat.messages import with_reasoning_inline
from fastrl.models.families import why_not_native
from fastrl.models.loading import Tokenizer, load_model, load_tokenizer, resolve_device, scoring_dtype
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.rewards.answers import Answer, as_messages, text_of, transcript
from fastrl.rewards.judges.base import Give, GradualJudge, Pair, checked
from fastrl.types import Prompt, Trajectory, Turn

CRITERIA = "A good answer is helpful, correct and clear."
COMPARE = "{}\n\n[Prompt]\n{}\n\n[Answer A]\n{}\n\n[Answer B]\n{}\n\nWhich answer is better? Reply A or B."
RATE = (
    "{}\n\n[Prompt]\n{}\n\n[Answer]\n{}\n\nRate the answer from 1 (worst) to 5 (best). Reply with one digit."
)
BATCH_TOKENS = 4096


class LanguageModelJudge(GradualJudge):
    """Compares in both orders and averages. Called as a reward function, it gives ratings from 0 to 1.

    `criteria` says what makes an answer good. `truncated` counts the questions that were too long.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        criteria: str | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.source = f"llm:{os.fspath(name_or_folder)}" + (f"#{criteria}" if criteria else "")
        self.__name__ = "llm_judge"  # in metrics
        self.criteria, self.truncated = criteria or CRITERIA, 0
        place = resolve_device(device)
        self.model = load_model(name_or_folder, scoring_dtype(place)).to(place)
        self.tokenizer: Tokenizer = load_tokenizer(name_or_folder)
        if self.tokenizer is None:
            raise ValueError(f"judge {self.source} has no tokenizer")
        self.max_tokens = getattr(self.model.config.get_text_config(), "max_position_embeddings", 0) or 2**20
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, added)) or "(?!)")
        # Other architectures share no prefix, and hold the logits of every token that they are given.
        self._at_once = 1 if why_not_native(self.model) else 32

    def label(self, pairs: Sequence[Pair], give: Give) -> None:
        for start in range(0, len(pairs), self._at_once):
            questions = []
            for pair in pairs[start : start + self._at_once]:
                prompt, a, b = self._text(pair.prompt), self._text(pair.a), self._text(pair.b)
                questions += self._fitted(COMPARE, [(prompt, a, b), (prompt, b, a)], "AB")
            first_wins = self._choose(questions)[:, 0]
            for offset, value in enumerate((0.5 + (first_wins[::2] - first_wins[1::2]) / 2).tolist()):
                give(start + offset, checked(self.source, value))

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Answer]) -> list[float]:
        """The mean of the model's distribution over the ratings."""
        if len(prompts) != len(completions):
            raise ValueError(f"{len(prompts)} prompts for {len(completions)} completions")
        texts = [(self._text(p), self._text(c)) for p, c in zip(prompts, completions, strict=True)]
        ratings: list[float] = []
        for start in range(0, len(texts), self._at_once):
            questions = [self._fitted(RATE, [parts], "12345")[0] for parts in texts[start:][: self._at_once]]
            ratings += (self._choose(questions) @ torch.linspace(0, 1, 5, dtype=torch.float64)).tolist()
        return ratings

    def _text(self, part: Prompt | Answer) -> str:
        messages = [with_reasoning_inline(message) for message in as_messages(part, "")]
        text = text_of(messages[0]) if len(messages) == 1 else transcript(messages)
        # A space breaks up special tokens, with which an answer could end the question and reply to it.
        text = self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)
        return text.encode(errors="replace").decode()

    def _fitted(self, form: str, orders: list[tuple[str, ...]], verdicts: str) -> list[list[list[int]]]:
        """[order][verdict] -> ids. The longest parts lose their beginnings, alike in every order, to fit."""
        whole = keep = max(map(len, orders[0]))
        while True:
            cut = [
                [part if len(part) <= keep else f"...{part[-keep:]}" for part in parts] for parts in orders
            ]
            questions = [self._encode(form.format(self.criteria, *parts), verdicts) for parts in cut]
            longest = max(len(ids) for question in questions for ids in question)
            if longest <= self.max_tokens:
                break
            keep = int(keep * min(0.9, self.max_tokens / longest))
            if keep < 1:
                raise ValueError(f"judge {self.source}: the criteria fill its {self.max_tokens} tokens")
        if keep < whole:
            self.truncated += 1
            if self.truncated == 1:
                warnings.warn(
                    f"judge {self.source} reads {self.max_tokens} tokens; "
                    "prompts and answers that are too long lose their beginning",
                    stacklevel=2,
                )
        return questions

    def _encode(self, question: str, verdicts: str) -> list[list[int]]:
        chat, text = self._format, f"{question}\nReply: "
        if chat.templated:
            text = chat.before_answer(as_messages(question, "user"))
        # Whole, since a verdict may merge with the space before it.
        return [chat.encode(text + verdict, rendered=True) for verdict in verdicts]

    @property
    def _format(self) -> ChatFormat:
        return ChatFormat.of(self.tokenizer, enable_thinking=False, thinking=False)

    @torch.no_grad()
    def _choose(self, questions: list[list[list[int]]]) -> Tensor:
        """[question, verdict]: probabilities, given that the reply is one of the verdicts."""
        replies = []
        for question in questions:
            shared = next((i for i, ids in enumerate(zip(*question, strict=False)) if len({*ids}) > 1), 0)
            if not shared:
                raise ValueError(f"judge {self.source}: its tokenizer cannot tell the verdicts apart")
            replies += [Trajectory(ids, [Turn(shared, len(ids), None)], [], group=0) for ids in question]
        logp = torch.zeros(len(replies), dtype=torch.float64)
        for batch in pack(
            replies, max(BATCH_TOKENS, *(len(r.token_ids) for r in replies)), self.model.device
        ):
            logp[batch.members] = packed_logprobs(self.model, batch)[0].sum(1).cpu().double()
        return logp.view(len(questions), -1).softmax(1)
