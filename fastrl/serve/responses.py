"""A job's completions as OpenAI's response, whole or in chunks."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastrl.engine import Completion
from fastrl.serve.batcher import Job
from fastrl.serve.reading import Reader
from fastrl.serve.requests import ChatRequest, CompletionRequest, Request
from fastrl.serve.text import Vocabulary

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(eq=False)
class Exchange:
    """A request, the job that answers it, and how each prompt's replies are read."""

    request: Request
    job: Job
    readers: Sequence[Reader]
    vocabulary: Vocabulary
    model: str
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def is_chat(self) -> bool:
        return isinstance(self.request, ChatRequest)

    def reader(self, choice: int) -> Reader:
        return self.readers[choice // self.request.n]

    def message(self, choice: int, completion: Completion) -> Json:
        """As much of the reply as the client has asked for."""
        message = self.reader(choice).message(completion, choice)
        if "tool_calls" in message and not getattr(self.request, "parallel_tool_calls", True):
            del message["tool_calls"][1:]
        return message

    def whole(self, drawn: Sequence[Completion]) -> Json:
        choices = []
        for index, completion in enumerate(drawn):
            message = self.message(index, completion)
            if self.is_chat:
                empty = None if "tool_calls" in message else ""
                said = {"message": {"role": "assistant", "content": empty, **_chat_fields(message)}}
            else:
                said = {"text": self.echo(index) + message["content"]}
            choices.append(self.choice(index, said, completion, ending=self.ending(completion, message)))
        return self.envelope(choices, first=True) | self.usage(drawn)

    def stream(self) -> "Stream":
        return Stream(self)

    def envelope(self, choices: list[Json], first: bool = False) -> Json:
        kind = "chat.completion.chunk" if self.job.streamed else "chat.completion"
        body = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.name}",
            "object": kind if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
        if first and self.is_chat and self.request.return_token_ids:
            body["prompt_token_ids"] = self.job.prompts[0]
        return body

    def choice(
        self,
        index: int,
        said: Json,
        completion: Completion,
        *,
        start: int = 0,
        offset: int = 0,
        ending: Json | None = None,
    ) -> Json:
        """Covers the tokens from `start` on, whose text begins `offset` characters in."""
        choice = {"index": index, **said, "logprobs": self._logprobs(completion, start, offset)}
        if self.request.return_token_ids:
            choice["token_ids"] = completion.token_ids[start:]
            if not self.is_chat and start == 0:
                choice["prompt_token_ids"] = self.job.prompts[index // self.request.n]
        return choice | (ending or {"finish_reason": None})

    def echo(self, index: int) -> str:
        if not (isinstance(self.request, CompletionRequest) and self.request.echo):
            return ""
        prompt = self.request.prompt[index // self.request.n]
        return prompt if isinstance(prompt, str) else self.vocabulary.decode(prompt)

    def ending(self, completion: Completion, message: Json) -> Json:
        """`stop_reason` is vLLM's: the request's own string or token id that ended the reply."""
        reason = completion.finish_reason
        cause: int | str | None = None
        if reason == "stop" and completion.token_ids[-1] in self.request.stop_token_ids:
            cause = completion.token_ids[-1]
        elif reason == "stop" and self.request.stop:
            text = self.vocabulary.decode(completion.token_ids)
            cause = min((stop for stop in self.request.stop if stop in text), key=text.index, default=None)
        if reason == "stop" and "tool_calls" in message and not getattr(self.request, "forced_tool", None):
            reason = "tool_calls"
        return {"finish_reason": reason, "stop_reason": cause}

    def usage(self, drawn: Sequence[Completion]) -> Json:
        read, written = sum(map(len, self.job.prompts)), sum(len(choice.token_ids) for choice in drawn)
        return {
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        }

    def _logprobs(self, completion: Completion, start: int, offset: int) -> Json | None:
        if (count := self.request.alternatives) is None:
            return None
        ids = completion.token_ids[start:]
        drawn = list(map(self._token, ids, completion.logprobs[start:]))
        likeliest = completion.top_logprobs[start:] if count else [{}] * len(ids)
        tops = [
            [self._token(*pair) for pair in sorted(top.items(), key=lambda p: -p[1])] for top in likeliest
        ]
        if self.is_chat:
            return {
                "content": [token | {"top_logprobs": top} for token, top in zip(drawn, tops, strict=True)]
            }
        lengths = (len(self.vocabulary.text(token)) for token in ids)
        return {
            "tokens": [token["token"] for token in drawn],
            "token_logprobs": [token["logprob"] for token in drawn],
            "top_logprobs": [
                {one["token"]: one["logprob"] for one in [*top, token]}
                for token, top in zip(drawn, tops, strict=True)
            ],
            "text_offset": [*itertools.accumulate(lengths, initial=offset)][:-1],
        }

    def _token(self, token: int, logprob: float) -> Json:
        text = f"token_id:{token}" if self.request.return_tokens_as_token_ids else self.vocabulary.text(token)
        return {
            "token": text,
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": [*self.vocabulary.bytes(token)],
        }


class Stream:
    """Remembers what has been sent of each choice."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, size = exchange, exchange.job.size
        self._drafts = [exchange.reader(index).draft() for index in range(size)]
        self._tokens, self._offsets = [0] * size, [0] * size
        self._open, self._begun = set(range(size)), False

    def chunks(self, drawn: Sequence[Completion]) -> Iterator[Json]:
        """What is new in `drawn`."""
        exchange, was_open = self._exchange, bool(self._open)
        if exchange.is_chat and not self._begun:
            for index in range(len(drawn)):
                role = {
                    "delta": {"role": "assistant", "content": ""},
                    "logprobs": None,
                    "finish_reason": None,
                }
                yield exchange.envelope([{"index": index, **role}], first=index == 0)
        self._begun = True
        for index, completion in enumerate(drawn):
            if len(completion.token_ids) > self._tokens[index]:
                yield exchange.envelope([self._choice(index, completion)])
        if was_open and not self._open and exchange.request.stream_options.include_usage:
            yield exchange.envelope([]) | exchange.usage(drawn)

    def _choice(self, index: int, completion: Completion) -> Json:
        exchange, start, offset, ending = self._exchange, self._tokens[index], self._offsets[index], None
        if completion.finish_reason:
            message = exchange.message(index, completion)
            new, ending = self._drafts[index].rest(message), exchange.ending(completion, message)
            self._open.remove(index)
        else:
            new = self._drafts[index].extend(completion.token_ids[start:])
        if exchange.is_chat:
            said: Json = {"delta": _chat_fields(new, numbered=True)}
        else:
            said = {"text": ("" if start else exchange.echo(index)) + new.get("content", "")}
        self._tokens[index] = len(completion.token_ids)
        self._offsets[index] += sum(len(exchange.vocabulary.text(t)) for t in completion.token_ids[start:])
        return exchange.choice(index, said, completion, start=start, offset=offset, ending=ending)


def _chat_fields(message: Json, numbered: bool = False) -> Json:
    """The parts of a message that are not empty. Clients know reasoning under either of two names."""
    fields = {"content": message["content"]} if message.get("content") else {}
    if reasoning := message.get("reasoning_content"):
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for index, call in enumerate(message.get("tool_calls", ())):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        function = {
            "name": call["function"]["name"],
            "arguments": arguments.encode(errors="replace").decode(),
        }
        fields.setdefault("tool_calls", []).append(
            ({"index": index} if numbered else {})
            | {"id": call["id"], "type": "function", "function": function}
        )
    return fields
