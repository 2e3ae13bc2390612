"""One episode of an agent: its calls, and the trajectory that they add up to."""

import hashlib
import json
import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastrl.chat import Transcript
from fastrl.engine import Completion, SamplingParams
from fastrl.rollout.episode import describe
from fastrl.serve.batcher import Job
from fastrl.serve.errors import ApiError
from fastrl.serve.prompts import TOO_LONG, Encoded, Prompter
from fastrl.serve.requests import Request
from fastrl.serve.responses import Exchange
from fastrl.types import Message, Problem, Prompt, Trajectory, Turn

TOO_MANY = "max_turns_exceeded"


class Reply(NamedTuple):
    """One choice of one call, as far as the agent has received it."""

    prompt: Encoded
    completion: Completion
    message: Message
    whole: Message  # with its start, if the prompt's last message began it

    @property
    def ids(self) -> list[int]:
        return self.prompt.ids + self.completion.token_ids

    def transcript(self) -> Transcript | None:
        """Up to the end of this reply, for a call that goes on from it."""
        if self.prompt.transcript is None:
            return None
        transcript = self.prompt.transcript.fork()
        ids = self.ids[len(transcript.context) :]  # with the opening of a forced tool call
        transcript.act(self.message["content"], ids, [0.0] * len(ids), message=self.message)
        return transcript


@dataclass(eq=False)
class _Call:
    exchange: Exchange
    prompts: list[Encoded]
    wave: int  # calls that overlap in time share this
    _read: tuple[list[Completion], list[tuple[Any, Reply]]] = field(default_factory=lambda: ([], []))

    @property
    def job(self) -> Job:
        return self.exchange.job

    def replies(self) -> list[tuple[Any, Reply]]:
        """Each with what a prompt that goes on from it begins with: text, or the digest of messages."""
        if (sent := self.job.sent) and sent is not self._read[0]:
            self._read = sent, [self._reply(i, choice) for i, choice in enumerate(sent) if choice.token_ids]
        return self._read[1]

    def _reply(self, index: int, completion: Completion) -> tuple[Any, Reply]:
        """A prompt that lacks one of its tool calls, or a text that lacks its stop string, is a branch."""
        prompt, reader = self.prompts[index // self.job.params.n], self.exchange.reader(index)
        message = whole = reader.message(completion, index)
        if isinstance(prompt.context, str):
            said = reader.parse(reader.text(completion.token_ids), ())["content"]
            return prompt.context + said, Reply(prompt, completion, message, whole)
        history = [*prompt.context]
        if getattr(self.exchange.request, "continue_final_message", False):
            whole = message | {"content": history.pop()["content"] + message["content"]}
        return _digests([*history, whole])[-1], Reply(prompt, completion, message, whole)


class AgentEpisode:
    """The session behind one episode's endpoint. Every reply is drawn as `params` says, and recorded."""

    model = "policy"

    def __init__(self, prompter: Prompter, problem: Problem, params: SamplingParams, max_turns: int) -> None:
        self._prompter, self._problem, self._params, self._max_turns = prompter, problem, params, max_turns
        self._lock = threading.Lock()
        self._calls: list[_Call] = []
        self._draws: dict[bytes, list[_Call]] = defaultdict(list)  # calls that ask the same, by their digest
        self._closed = False
        self._refusals: set[str | None] = set()  # the codes of its errors
        self.overridden: set[str] = set()  # the agent's sampling settings that were not used

    def begin(self, request: Request, is_retry: bool) -> Exchange:
        with self._lock:
            if self._closed:
                raise ApiError(401, "this episode is over", code="invalid_api_key")
            given = request.sampling().items()
            self.overridden |= {name for name, value in given if value != getattr(self._params, name)}
            self.overridden |= {*request.missing_samplers}
            try:
                prompts = self._prompter.prompts(request, self._recall)
            except ApiError as error:
                self._refusals.add(error.code)
                raise
            # The engine keys its random streams by the prompt, so only calls with the same one need numbers.
            draws = self._draws[hashlib.sha256(repr([prompt.ids for prompt in prompts]).encode()).digest()]
            number = _number(draws, request, is_retry)
            earlier = draws[number] if number < len(draws) else None
            if earlier and earlier.job.sent and earlier.job.finished:
                return earlier.exchange
            calls = [call for call in self._calls if call is not earlier]
            if sum(not call.job.abandoned for call in calls) >= self._max_turns:
                self._refusals.add(TOO_MANY)
                message = f"the episode has made its {self._max_turns} calls; --max-turns sets the limit"
                raise ApiError(400, message, code=TOO_MANY)
            seed = self._params.seed
            params = replace(self._params, seed=None if seed is None else seed + (number << 160))
            exchange = self._prompter.exchange(request, prompts, params, request.model or self.model)
            wave = calls[-1].wave + (not self.is_waiting()) if calls else 0
            call = _Call(exchange, prompts, wave)
            self._calls, draws[number : number + 1] = [*calls, call], [call]
            return exchange

    def is_waiting(self) -> bool:
        """Whether the engine is at work for it."""
        return any(call.job.running for call in self._calls)

    def replies(self) -> int:
        """How many of its calls the engine has answered."""
        return sum(bool(call.job.drawn) for call in self._calls)

    def close(self) -> list[Job]:
        """Refuses further calls, and returns the jobs of those so far."""
        with self._lock:
            self._closed = True
            return [call.job for call in self._calls]

    def trajectory(
        self, group: int, reward: float | None, error: BaseException | None, version: int
    ) -> Trajectory:
        """Each reply that the agent received is one turn, in the very context that it was drawn in."""
        # Concurrent calls arrive in any order, which must not show in the result.
        answered = [(call, reply) for call in self._calls for _, reply in call.replies()]
        answered.sort(key=lambda pair: (pair[0].wave, pair[1].prompt.ids, pair[1].completion.token_ids))
        branches = _branches([reply for _, reply in answered])
        ids, turns, logprobs, starts = list[int](), list[Turn](), list[float](), list[int]()
        for branch in branches:
            starts.append(len(ids))
            for reply in branch:
                start = len(ids) + len(reply.prompt.ids)
                turns.append(Turn(start, start + len(reply.completion.token_ids), None, version))
                logprobs += reply.completion.logprobs
            ids += branch[-1].ids

        info: dict[str, Any] = {"source": self._problem.source, **_log(branches, self._problem)}
        if error is None and not turns:
            error = ValueError(
                "the agent got no reply from its endpoint: does its client use endpoint.base_url?"
            )
        if error is not None:
            return Trajectory(
                ids, turns, logprobs, group, False, info | {"error": describe(error)}, (*starts[1:],)
            )
        turns[-1] = replace(turns[-1], reward=reward)
        last_call, last = answered[-1]
        cut_off = last.completion.finish_reason == "length" and not last_call.exchange.request.max_tokens
        info |= {"overflow": True} if TOO_LONG in self._refusals else {}
        terminated = not cut_off and self._refusals.isdisjoint([TOO_LONG, TOO_MANY])
        routing = () if last.completion.routing is None else (*(b[-1].completion.routing for b in branches),)
        return Trajectory(ids, turns, logprobs, group, terminated, info, (*starts[1:],), routing)

    def _recall(self, context: Prompt) -> tuple[Transcript | None, Prompt]:
        """Finds the earlier replies in a prompt, and puts them back as they were sampled."""
        known = {start: reply for call in self._calls for start, reply in call.replies()}
        if isinstance(context, str):
            starts = [
                start for start in known if isinstance(start, str) and start and context.startswith(start)
            ]
            return (known[max(starts, key=len)].transcript() if starts else None), context
        latest, messages, call_ids = None, [], dict[str | None, str]()
        for message, digest in zip(context, _digests(context), strict=True):
            if reply := known.get(digest):
                pairs = zip(message.get("tool_calls", ()), reply.whole.get("tool_calls", ()), strict=True)
                call_ids = {theirs.get("id"): own["id"] for theirs, own in pairs}
                latest, message = reply, reply.whole
            elif message["role"] == "tool" and message.get("tool_call_id", "") in call_ids:
                message = message | {"tool_call_id": call_ids[message["tool_call_id"]]}
            messages.append(message)
        return latest and latest.transcript(), messages


def _number(draws: list[_Call], request: Request, is_retry: bool) -> int:
    """Which draw of this prompt a call is. One that repeats a lost call takes its place."""
    same = [number for number, call in enumerate(draws) if is_retry and call.exchange.request == request]
    lost = [number for number, call in enumerate(draws) if call.job.abandoned]
    return next(iter([*(number for number in same if number in lost), *same[-1:], *lost]), len(draws))


def _digests(messages: list[Message]) -> list[bytes]:
    """For each message, a digest of it and all before it that does not depend on how a client spells them."""
    digests, digest = [], hashlib.sha256()
    for message in messages:
        calls = [[c["function"]["name"], c["function"]["arguments"]] for c in message.get("tool_calls", ())]
        digest.update(
            json.dumps([message["role"], message["content"].strip(), _whole(calls)], sort_keys=True).encode()
        )
        digests.append(digest.digest())
    return digests


def _whole(value: Any) -> Any:
    """2.0 as 2, which is how some clients send it back."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _branches(replies: list[Reply]) -> list[list[Reply]]:
    """A reply joins the longest branch that its context begins with. The latest reply's branch comes last."""
    branches: list[tuple[list[int], list[Reply]]] = []
    for reply in replies:
        extended = (i for i, (ids, _) in enumerate(branches) if reply.prompt.ids[: len(ids)] == ids)
        index = max(extended, key=lambda i: len(branches[i][0]), default=None)
        branches.append((reply.ids, [reply] if index is None else [*branches.pop(index)[1], reply]))
    return [branch for _, branch in branches]


def _log(branches: list[list[Reply]], problem: Problem) -> dict[str, Any]:
    """The first call's messages, and all that followed: each branch from where it leaves the one before."""
    shown, before, opening = list[Message](), list[Message](), problem.prompt
    for reply in (reply for branch in branches for reply in branch):
        context = reply.prompt.context
        if isinstance(context, str):
            known = before[0]["content"] if before else ""
            messages = [{"role": "user", "content": context.removeprefix(known)}]
            new, before = messages, [{"content": context + reply.message["content"]}]
        else:
            same = (
                index for index, (old, now) in enumerate(zip(before, context, strict=False)) if old != now
            )
            new, before = context[next(same, len(before)) :], [*context, reply.message]
        if shown:
            shown += new
        else:
            opening = new
        shown.append(reply.message)
    answer = {"answer": problem.columns["answer"]} if "answer" in problem.columns else {}
    return {"prompt": opening, "completion": shown, **answer}
