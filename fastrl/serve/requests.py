"""The bodies of OpenAI's two requests, with vLLM's additions. A null is the same as a missing field."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from fastrl.serve.errors import ApiError, unsupported
from fastrl.types import Message

MAX_CHOICES = 1024  # of one request: n for each prompt
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_TOP_LOGPROBS = 20

# Settings that would change what is drawn and that the engine lacks, each with the value that means "off".
MISSING_SAMPLERS: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
    "bad_words": [],
    "allowed_token_ids": None,
}
_NO_GRAMMAR = "decoding cannot be held to a format; ask for it in the prompt, or use a tool with tool_choice"
_TEXT_ONLY = "only text is read and written"
# Fields that cannot be ignored without a wrong answer: the harmless value, and what to say of any other.
_REFUSED: dict[str, tuple[Any, str]] = {
    "response_format": ({"type": "text"}, _NO_GRAMMAR),
    **{f"guided_{kind}": (None, _NO_GRAMMAR) for kind in ("json", "regex", "choice", "grammar")},
    "structured_outputs": (None, _NO_GRAMMAR),
    "functions": ([], "use tools"),
    "function_call": ("none", "use tool_choice"),
    "modalities": (["text"], _TEXT_ONLY),
    "audio": (None, _TEXT_ONLY),
    "web_search_options": (None, "give the model a search tool of your own"),
    "suffix": ("", "the model only continues the prompt"),
    "best_of": (1, "use n, and choose among the completions"),
    "prompt_logprobs": (None, "only sampled tokens have log-probs"),
    "use_beam_search": (False, "the engine samples"),
    "include_stop_str_in_output": (False, "a choice's stop_reason holds the string that ended it"),
    "truncate_prompt_tokens": (None, "shorten the prompt yourself"),
    "documents": (None, "pass them in chat_template_kwargs"),
    "chat_template": (None, "start the server with --chat-template-file"),
}


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return _present(fields) if isinstance(fields, dict) else fields


class StreamOptions(_Fields):
    include_usage: bool = False


class Request(_Fields):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=1 << 30)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        [], max_length=MAX_STOPS
    )
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors()[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])[1:]
            message = f"{param or 'the body'}: {fault['msg'].removeprefix('Value error, ')}"
            raise ApiError(400, message[:500], param or None) from None
        for name, value in (request.model_extra or {}).items():
            if name in _REFUSED and value != _REFUSED[name][0]:
                raise unsupported(name, _REFUSED[name][1])
        return request

    @field_validator("stop", mode="before")
    @classmethod
    def _one_as_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self) -> dict[str, Any]:
        """Those of its settings that decide what is drawn, as arguments of `SamplingParams`."""
        top_k = self.top_k and max(self.top_k, 0)  # vLLM's -1 is off, too
        given = {"temperature": self.temperature, "top_p": self.top_p, "top_k": top_k, "min_p": self.min_p}
        return _present(given | {"seed": self.seed})

    @property
    def missing_samplers(self) -> list[str]:
        given = self.model_extra or {}
        return [name for name, off in MISSING_SAMPLERS.items() if given.get(name, off) != off]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list at each position. None if no log-probs are wanted."""
        raise NotImplementedError


class CompletionRequest(Request):
    prompt: list[Any]  # of prompts: each a string or token ids
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        for one in prompts:
            if not (isinstance(one, str) or (isinstance(one, list) and all(type(t) is int for t in one))):
                raise ValueError("it must be a string, a list of token ids, or a list of those")
        return prompts

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"n for each prompt must come to at most {MAX_CHOICES} completions", "prompt")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "with logprobs, since only sampled tokens have log-probs")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class _Parameters(_Fields):
    properties: dict[str, Any] = {}


class _Function(_Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: _Parameters = _Parameters()


class _Tool(_Fields):
    type: Literal["function"]
    function: _Function


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    tools: list[dict[str, Any]] = []  # as they were sent, since the template shows their keys in order
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    echo: bool = False

    @field_validator("messages")
    @classmethod
    def _plain_messages(cls, messages: list[Message]) -> list[Message]:
        return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]

    @field_validator("tools")
    @classmethod
    def _function_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, tool in enumerate(tools):
            try:
                _Tool.model_validate(tool)
            except ValidationError:
                form = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
                raise ApiError(400, f"tools[{index}] must have the form {form}", f"tools[{index}]") from None
        return [tool | {"function": _present(tool["function"])} for tool in tools]

    @model_validator(mode="after")
    def _possible(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if self.continue_final_message and self.messages[-1]["role"] != "assistant":
            raise ApiError(400, "continue_final_message needs the assistant's message last", "messages")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "it may be false only with continue_final_message")
        if self.echo:
            raise unsupported("echo", "a chat's reply holds only what the model adds")
        named = any(self.forced_tool == tool["function"]["name"] for tool in self.tools)
        if not (
            named or self.tool_choice in ("auto", "none") or (self.tool_choice == "required" and self.tools)
        ):
            message = 'tool_choice must be "auto", "none", "required" (with tools), or name one of the tools'
            raise ApiError(400, message, "tool_choice")
        return self

    @property
    def forced_tool(self) -> str | None:
        match self.tool_choice:
            case {"type": "function", "function": {"name": str(name)}}:
                return name
        return None

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _plain(message: Message, where: str) -> Message:
    """The message with its content as one string, and without what a client merely carries along."""
    if message.get("role") not in ("system", "developer", "user", "assistant", "tool"):
        roles = "system, developer, user, assistant or tool"
        raise ApiError(400, f"{where}.role must be {roles}, not {message.get('role')!r:.80}", f"{where}.role")
    message = _present(message)
    if "content" not in message and message["role"] != "assistant":
        raise ApiError(400, f"{where} has no content", f"{where}.content")
    if "function_call" in message:
        raise unsupported(f"{where}.function_call", "use tool_calls")
    plain = {"role": message["role"], "content": _text(message.get("content", ""), f"{where}.content")}
    message["reasoning_content"] = message.get("reasoning") or message.get("reasoning_content")
    for name in ("name", "tool_call_id", "reasoning_content"):
        if message.get(name):
            plain[name] = _text(message[name], f"{where}.{name}")
    if calls := message.get("tool_calls"):
        calls = calls if isinstance(calls, list) else [None]
        plain["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return plain


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise ApiError(400, f"{where} must be a string or a list of text parts", where)
    return "".join(texts)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = from_json(arguments, allow_inf_nan=False) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise TypeError
    except (TypeError, KeyError, ValueError, AttributeError):
        message = f"{where} needs a function with a name, and arguments that are a JSON object"
        raise ApiError(400, message, where) from None
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return {"type": "function", **named, "function": {"name": name, "arguments": arguments}}
