"""From a request to the token ids that the engine is given."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastrl.chat import ChatFormat, Transcript
from fastrl.chat.template import shared_length
from fastrl.engine import Engine, SamplingParams
from fastrl.serve.batcher import Job
from fastrl.serve.errors import ApiError
from fastrl.serve.reading import Reader
from fastrl.serve.requests import ChatRequest, CompletionRequest, Request
from fastrl.serve.responses import Exchange
from fastrl.serve.text import Vocabulary
from fastrl.types import Message, Prompt

TOO_LONG = "context_length_exceeded"
_MAX_CHARACTERS_PER_TOKEN = 256  # lets a huge prompt be refused without tokenising it

# Given a prompt: the transcript of the earlier call that it extends, if any, and the prompt to use.
Recall = Callable[[Prompt], tuple[Transcript | None, Prompt]]


class Encoded(NamedTuple):
    ids: list[int]
    context: Prompt = ""
    transcript: Transcript | None = None  # None for a prompt that came as ids
    opening: str = ""  # of a tool call that the reply must make. `ids` ends with it.


class Prompter:
    def __init__(self, engine: Engine, use_template: bool = True) -> None:
        if engine.tokenizer is None:
            raise ValueError("an endpoint speaks text, and this model has no tokenizer")
        self._engine, self._tokenizer, self._use_template = engine, engine.tokenizer, use_template
        self._vocabulary = Vocabulary(engine.tokenizer)
        self._chat = ChatFormat.of(engine.tokenizer, use_template)
        self.templated = self._chat.templated
        self.room = engine.longest_prompt(1) + 1  # for a prompt and its reply

    def prompts(self, request: Request, recall: Recall = lambda context: (None, context)) -> list[Encoded]:
        """Raises ApiError for a prompt that the template or the engine cannot take."""
        try:
            if isinstance(request, ChatRequest):
                prompts = [self._conversation(request, *recall(request.messages))]
            else:
                assert isinstance(request, CompletionRequest)
                prompts = [
                    self._text(*recall(p)) if isinstance(p, str) else Encoded(p) for p in request.prompt
                ]
            for prompt in prompts:
                if len(prompt.ids) >= self.room:
                    raise too_long(f"{len(prompt.ids)} tokens", self.room, _field(request))
                if prompt.transcript is None:
                    self._engine.encode(prompt.ids)
        except ValueError as error:
            raise ApiError(400, str(error), _field(request)) from None
        return prompts

    def exchange(
        self, request: Request, prompts: Sequence[Encoded], params: SamplingParams, model: str
    ) -> Exchange:
        """`params` says how to sample, and how long where the request does not. The request adds the rest."""
        longest = max(len(prompt.ids) for prompt in prompts)
        params = replace(
            params,
            n=request.n,
            max_tokens=min(request.max_tokens or params.max_tokens, self.room - longest),
            stop=(*params.stop, *request.stop),
            stop_token_ids=(*params.stop_token_ids, *request.stop_token_ids),
            ignore_eos=params.ignore_eos or request.ignore_eos,
            top_logprobs=request.alternatives or 0,
        )
        chat = self._format(request) if isinstance(request, ChatRequest) else None
        readers = [
            Reader(
                request,
                params,
                self._vocabulary,
                chat,
                p.transcript.prompt if p.transcript else "",
                p.opening,
            )
            for p in prompts
        ]
        job = Job([prompt.ids for prompt in prompts], params, request.stream)
        return Exchange(request, job, readers, self._vocabulary, model)

    def _conversation(self, request: ChatRequest, earlier: Transcript | None, messages: Prompt) -> Encoded:
        assert not isinstance(messages, str)
        self._check_length(sum(len(message["content"]) for message in messages), "messages")
        chat = self._format(request)
        transcript = earlier.fork(chat) if earlier else Transcript(chat)
        transcript.observe(messages, request.tools, begun=request.continue_final_message)
        opening = _call_opening(chat, request, messages, transcript.prompt)
        ids = transcript.context + (chat.encode(opening, follows=True) if opening else [])
        return Encoded(ids, messages, transcript, opening)

    def _text(self, earlier: Transcript | None, text: Prompt) -> Encoded:
        if not text:
            raise ValueError("the prompt is empty")
        self._check_length(len(text), "prompt")
        transcript = earlier.fork() if earlier else Transcript(self._chat)
        transcript.observe(text)
        return Encoded(transcript.context, text, transcript)

    def _check_length(self, characters: int, field: str) -> None:
        if characters > _MAX_CHARACTERS_PER_TOKEN * self.room:
            raise too_long(f"{characters} characters", self.room, field)

    def _format(self, request: ChatRequest) -> ChatFormat:
        effort = request.reasoning_effort
        if not (effort or request.chat_template_kwargs):
            return self._chat
        taken = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        if clash := sorted(
            (taken | {"messages", "tokenizer", "use_template"}) & {*request.chat_template_kwargs}
        ):
            message = f"chat_template_kwargs cannot set {clash[0]!r}: it is no variable of a template"
            raise ApiError(400, message, "chat_template_kwargs")
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return ChatFormat.of(self._tokenizer, self._use_template, **implied | request.chat_template_kwargs)


def too_long(prompt_has: str, room: int, field: str) -> ApiError:
    """Agent frameworks look for OpenAI's code, or for its words "maximum context length"."""
    message = f"this model's maximum context length is {room} tokens, but the prompt has {prompt_has}"
    return ApiError(400, message, field, TOO_LONG)


def _field(request: Request) -> str:
    return "messages" if isinstance(request, ChatRequest) else "prompt"


def _call_opening(chat: ChatFormat, request: ChatRequest, messages: list[Message], prompt: str) -> str:
    """A call that `tool_choice` demands is begun for the model, as its template would write it."""
    tools = request.tools
    if request.tool_choice in ("auto", "none"):
        return ""
    if name := request.forced_tool or (len(tools) == 1 and tools[0]["function"]["name"]):
        calls = ({"name": name, "arguments": arguments} for arguments in ({}, {"key": "value"}))
        turns = [chat.write(messages, {"role": "assistant", "tool_calls": [c]}, tools).text for c in calls]
        opening = turns[0][: shared_length(*turns)].rstrip(" {<")  # these share a token with what follows
    else:
        opening = chat.call_opening(messages, tools)
    if chat.is_thinking(prompt + opening):
        opening = chat.before_answer(messages).removeprefix(chat.render(messages, begun=False)) + opening
    return opening
