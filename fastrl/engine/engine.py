"""The engine's public face: requests in, completions out."""

import contextlib
import functools
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastrl import limits
from fastrl.engine import text
from fastrl.engine.building import build_core, resolve_dtype
from fastrl.engine.native_core import NativeCore
from fastrl.engine.requests import Completion, Draw, Sample, SamplingParams, stream_seeds
from fastrl.engine.stopping import Stopping
from fastrl.engine.weights import WeightNames
from fastrl.models.families import why_not_native
from fastrl.models.kept import KeptActivations
from fastrl.models.loading import Model, Tokenizer, load_model, load_tokenizer, resolve_device
from fastrl.models.working import WorkingWeights
from fastrl.ops import checks as check


class Engine:
    """Samples from a transformers causal model, and gives the log-probability of each token.

    `dtype` is float32, bfloat16, or int8 on a CPU; auto is bfloat16 on a GPU that has it. At most `max_batch`
    samples run at once, and `cache_bytes` bounds the KV cache. `native` is false if the model runs through
    transformers, which shares no prefixes. Hooks on the model's modules do not run in a native engine.

    Any thread may call it, and the calls take turns. Ctrl-C may land anywhere: a `step` that raises is
    undone, and a `generate` cancels its requests. NaN or infinite logits raise `FloatingPointError`.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None = None,
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        max_batch: int = 256,
        cache_bytes: int | None = None,
        working: WorkingWeights | None = None,
        consume: bool = False,
        kept: KeptActivations | None = None,
        in_place: bool = False,
    ) -> None:
        """It can read a learner's `working` weights in place, and on a CPU fill its `kept` activations.

        With `consume` it takes the model's memory as it goes, and the model is of no use afterwards.
        With `in_place`, a model that is not native keeps its memory, and the engine reads it there.
        """
        if getattr(model, "generation_config", None) is None:
            raise TypeError(
                f"model must be a causal language model from transformers, not {type(model).__name__}; "
                "for a name or a folder use Engine.from_pretrained"
            )
        limits.follow_quota()
        self.tokenizer = tokenizer
        self.device = model.device if device == "auto" else resolve_device(device)
        self.dtype = resolve_dtype(dtype, self.device)
        self.version = 0  # of the weights: update_weights counts it up
        max_batch = int(check.number("max_batch", max_batch, 1, 1 << 16))
        budget = None if cache_bytes is None else int(check.number("cache_bytes", cache_bytes, 1, 2**62))
        self._settings = (self.dtype, self.device, max_batch, budget)
        self.vocab = len(model.get_input_embeddings().weight)
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        self._stopping = Stopping(model.generation_config.eos_token_id)
        in_place = in_place and bool(why_not_native(model))
        self._weight_names = None if working or in_place else WeightNames(model)
        with torch.inference_mode(False):  # or the weights could not be updated outside it
            self._core = build_core(model, *self._settings, working, consume or in_place, kept)
        self.native = isinstance(self._core, NativeCore)
        self._ids = itertools.count()
        self._pending: dict[int, list[Sample]] = {}
        self._resume: Callable[[], None] | None = None  # what must be done before the weights can be used
        self.before_work: Callable[[], None] = lambda: None  # a learner looks for changed weights here
        self._lock = threading.RLock()
        self._dirty = False  # whether a change to the core may have been cut short

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        *,
        max_batch: int = 256,
        cache_bytes: int | None = None,
    ) -> "Engine":
        """Loads safetensors, and never a pickle or a model's own code. With no tokenizer, prompts are ids."""
        device = resolve_device(device)
        dtype = resolve_dtype(dtype, device)
        # "auto" follows the config, which may name a narrower type than the file holds.
        model = load_model(name_or_folder, torch.float32 if dtype == torch.float32 else "auto")
        tokenizer = load_tokenizer(name_or_folder)
        limits: dict[str, Any] = {"max_batch": max_batch, "cache_bytes": cache_bytes}
        return cls(model, tokenizer, dtype=dtype, device=device, consume=True, **limits)

    def generate(
        self, prompts: Iterable[Any], params: SamplingParams | None = None
    ) -> list[list[Completion]]:
        """Returns `params.n` completions of each prompt. It refuses to run while a request is pending.

        A prompt is a string, which gets no chat template, a list of messages, or token ids. One that is
        repeated gets further samples.
        """
        params, seen = self.checked(params), Counter[tuple[int, ...]]()

        def submit(prompt: Any) -> int:
            ids = self.encode(prompt)
            # A repeated prompt gets further samples, and not the same ones again.
            seen[tuple(ids)] += params.n
            return self._submit(ids, params, first=seen[tuple(ids)] - params.n, evict_early=True)

        return self._complete(submit, text.as_batch(prompts))

    def score(
        self, prompts: Iterable[Any], continuations: Iterable[Any], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Each prompt's continuation (a string or token ids) with its log-probs, as if it had been drawn.

        Of `params`, only `temperature` and `top_logprobs` apply. Prompts that begin alike are computed once.
        """
        params, prompts = self.checked(params), text.as_batch(prompts)
        settings = SamplingParams(temperature=params.temperature, top_logprobs=params.top_logprobs, seed=0)
        if len(prompts) != len(continuations := text.as_batch(continuations)):
            raise ValueError(f"there are {len(prompts)} prompts, but {len(continuations)} continuations")

        def submit(pair: tuple[Any, Any]) -> int:
            ids, given = (
                self.encode(pair[0]),
                text.continuation(pair[1], self.tokenizer, self.vocab, self.context),
            )
            if len(ids) + len(given) > self.context:
                raise ValueError(
                    f"with its continuation it is longer than the context of {self.context} tokens"
                )
            return self._submit(
                ids, replace(settings, max_tokens=len(given)), 0, evict_early=True, given=given
            )

        return [group[0] for group in self._complete(submit, zip(prompts, continuations, strict=True))]

    def _complete(self, submit: Callable[[Any], int], prompts: Iterable[Any]) -> list[list[Completion]]:
        with self._lock:
            if self._pending:
                raise RuntimeError(
                    "generate cannot run while submitted requests are unfinished: step or cancel them"
                )
            requests, results = [], {}
            try:
                for index, prompt in enumerate(prompts):
                    try:
                        requests.append(submit(prompt))
                    except (TypeError, ValueError) as error:
                        raise type(error)(f"prompt {index}: {error}") from None
                while self._pending:
                    results.update(self.step())
            finally:
                if self._pending:
                    self._pending, self._dirty = {}, True
            return [results[request] for request in requests]

    def encode(self, prompt: Any) -> list[int]:
        """The token ids that a prompt is given to the model as."""
        return text.encode(prompt, self.tokenizer, self.vocab, self.context)

    def submit(self, prompt: Any, params: SamplingParams | None = None) -> int:
        """Queues one prompt, and returns the id under which `step` will give its completions."""
        return self._submit(self.encode(prompt), self.checked(params), first=0)

    def longest_prompt(self, max_tokens: int) -> int:
        """The most tokens that `submit` takes in a prompt that may get this many more."""
        capacity = self._core.capacity
        return self.context - 1 if capacity >= self.context else int(capacity) - max_tokens

    def checked(self, params: SamplingParams | None) -> SamplingParams:
        """The same settings, or the defaults. It raises if they do not suit this model."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        text.check_ids(params.stop_token_ids, self.vocab, "stop token id")
        text.check_ids(params.allowed_token_ids or (), self.vocab, "allowed token id")
        return params

    def _submit(
        self,
        ids: list[int],
        params: SamplingParams,
        first: int,
        evict_early: bool = False,
        given: Sequence[int] = (),
    ) -> int:
        limit = min(len(ids) + params.max_tokens, self.context)
        if limit > self._core.capacity:
            raise ValueError(
                f"the prompt and max_tokens come to {limit} tokens, but the cache holds "
                f"{self._core.capacity}: raise cache_bytes (--cache-gib) or lower max_tokens"
            )
        seed = int(torch.randint(1 << 62, (), device="cpu")) if params.seed is None else params.seed
        with self._lock:
            if not self._pending:
                self.before_work()
        with self._changing():
            request, rules = next(self._ids), self._stopping.rules(params, self.tokenizer, bool(given))
            samples = [
                Sample(request, i, params, own, [*ids, *given], limit, evict_early, len(given), *rules)
                for i, own in enumerate(stream_seeds(seed, ids, first, params.n))
            ]
            for start in range(0, params.n, self._core.max_batch):
                samples[start].forks = samples[start + 1 : start + self._core.max_batch]
                self._core.add(samples[start])
            self._pending[request] = samples
        return request

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C can land anywhere. After an unfinished change, the core is set up anew from `_pending`."""
        with self._lock:
            if self._dirty:
                self._core.clear()
                for sample in itertools.chain(*(self._pending[request] for request in sorted(self._pending))):
                    if not sample.completion:
                        sample.forks = []
                        self._core.add(sample)
            self._dirty = True
            yield
            self._dirty = False

    def step(self) -> dict[int, list[Completion]]:
        """Advances the running requests by a token, and returns the completions of those that finished."""
        draws: list[Draw] = []
        before: list[int] = []
        finished: dict[int, list[Sample]] = {}
        try:
            with self._lock:
                if not self._pending:
                    return {}
                self._resume_if_suspended()
                with self._changing(), torch.inference_mode(False), torch.no_grad():
                    draws = self._core.step()
                    before = [len(draw[0].logprobs) for draw in draws]
                    self._core.remove(ended := self._record(draws))
                groups = {key: self._pending[key] for key in sorted({sample.request for sample in ended})}
                finished = {key: group for key, group in groups.items() if all(s.completion for s in group)}
                return {
                    key: [s.completion for s in self._pending.pop(key) if s.completion] for key in finished
                }
        except BaseException:  # the step is undone
            with self._lock:
                self._dirty = True
                self._pending |= finished
                for (sample, *_), count in zip(draws, before, strict=False):
                    sample.rewind(count)
            raise

    def _record(self, draws: list[Draw]) -> list[Sample]:
        """Gives samples their draws, and returns those that have ended."""
        ended = []
        for sample, token, logp, top in draws:
            if token < 0:
                raise FloatingPointError(
                    f"the model's logits for request {sample.request} hold NaN or infinity: "
                    "its weights are probably broken"
                )
            sample.logprobs.append(logp)
            if top is not None:
                sample.top_logprobs.append(top)
            if not sample.given:
                sample.tokens.append(token)
            elif sample.length < sample.limit:
                continue
            if (
                token in sample.end_tokens
                or len(sample.tokens) >= sample.limit
                or (sample.may_stop is not None and sample.may_stop[token])
            ):
                completion = self._stopping.completion(sample, self.tokenizer)
                if completion:
                    sample.completion = replace(completion, routing=self._core.routing(sample))
                    ended.append(sample)
        return ended

    def partial(self, request: int) -> list[Completion]:
        """What a pending request's samples have drawn. Those that go on have no text or finish reason yet."""
        with self._lock:
            if request not in self._pending:
                raise ValueError(f"request {request} is not pending")
            return [sample.completion or sample.so_far("", "") for sample in self._pending[request]]

    def cancel(self, *requests: int) -> None:
        """Drops these requests and frees their pages. Ids that are not pending are ignored."""
        with self._changing():
            self._core.remove([sample for request in requests for sample in self._pending.pop(request, ())])

    def update_weights(self, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Copies in some or all weights, by their transformers names, and drops what the old ones cached.

        The whole update is checked first. A running sample keeps its tokens and goes on under the new
        weights.
        """
        if self._weight_names is None:
            raise RuntimeError("this engine reads its learner's weights, and has none of its own to update")
        tensors = self._weight_names.checked(named_tensors)
        with self._lock:
            self._resume_if_suspended()
            # If the copying is interrupted, it is done again before any step sees the mixture.
            self._resume = functools.partial(self._core.load, tensors)
            self.forget()
            self._resume_if_suspended()

    def unshare(self, model: Model) -> None:
        """Stops reading a learner's working weights, and makes a copy of its own of this model's."""
        with self._lock, torch.inference_mode(False):
            self.release()
            self._core, self._weight_names = build_core(model, *self._settings, None), WeightNames(model)
            self._dirty = True  # so that the new core is given what is pending

    def forget(self) -> None:
        """Says that the weights have changed: drops what the old ones cached, and counts `version` up."""
        with self._changing():
            self._core.forget()
            self.version += 1

    def suspend(self, resume: Callable[[], None]) -> list[Tensor]:
        """Stands aside while a trainer works. It calls `resume`, which must update every weight, before use.

        On a CPU it frees the cache, and lends the memory of its own weights, as flat float32 tensors.
        """
        with self._changing():
            self._resume = resume
            return self._core.suspend()

    def _resume_if_suspended(self) -> None:
        if (resume := self._resume) is None:
            return
        try:
            self._resume = None
            with torch.inference_mode(False):
                resume()
        except BaseException:
            self._resume = resume
            raise

    def release(self) -> None:
        """Gives the cache's memory back until the next step needs it."""
        with self._changing():
            self._core.release()
