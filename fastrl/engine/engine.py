"""The engine's public face: requests in, completions out."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fastrl.engine import text
from fastrl.engine.building import build_core, resolve_dtype
from fastrl.engine.native_core import NativeCore
from fastrl.engine.requests import Completion, Draw, Sample, SamplingParams, stream_seeds
from fastrl.engine.weights import WeightNames
from fastrl.models.loading import Model, Tokenizer, load_model, load_tokenizer, resolve_device
from fastrl.ops import _checks as check


class Engine:
    """Generates from its own copy of a transformers model's weights. Use it from one thread at a time."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None = None,
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        max_batch: int = 256,
        cache_bytes: int | None = None,
    ) -> None:
        if getattr(model, "generation_config", None) is None:
            raise TypeError(
                f"model must be a causal language model from transformers, not {type(model).__name__}; "
                "for a name or a folder use Engine.from_pretrained"
            )
        self.tokenizer = tokenizer
        self.device = model.device if device == "auto" else resolve_device(device)
        self.dtype = resolve_dtype(dtype, self.device)
        self.version = 0  # of the weights: update_weights counts it up
        self._max_batch = int(check.number("max_batch", max_batch, 1, 1 << 16))
        budget = None if cache_bytes is None else int(check.number("cache_bytes", cache_bytes, 1, 2**62))
        with torch.inference_mode(False):  # or the weights could not be updated outside it
            self._core = build_core(model, self.dtype, self.device, self._max_batch, budget)
        self.native = isinstance(self._core, NativeCore)

        self._vocab = len(model.get_input_embeddings().weight)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        eos = [model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
        self._eos = {token for ids in eos for token in (ids if isinstance(ids, list) else [ids])}
        self._weight_names = WeightNames(model)
        self._ids = itertools.count()
        self._pending: dict[int, list[Sample]] = {}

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
        device = resolve_device(device)
        dtype = resolve_dtype(dtype, device)
        # "auto" follows the config, which may name a narrower type than the file holds.
        model = load_model(name_or_folder, torch.float32 if dtype == torch.float32 else "auto")
        tokenizer = load_tokenizer(name_or_folder)
        return cls(model, tokenizer, dtype=dtype, device=device, max_batch=max_batch, cache_bytes=cache_bytes)

    def generate(
        self, prompts: Iterable[Any], params: SamplingParams | None = None
    ) -> list[list[Completion]]:
        """`params.n` completions of each prompt: a string, a list of chat messages or a list of token ids."""
        if self._pending:
            raise RuntimeError(
                "generate cannot run while submitted requests are unfinished: step or cancel them"
            )
        params = self._checked(params)
        requests, seen, results = [], Counter[tuple[int, ...]](), {}
        try:
            for index, prompt in enumerate(text.as_batch(prompts)):
                try:
                    ids = self.encode(prompt)
                    # A repeated prompt gets further samples, and not the same ones again.
                    requests.append(self._submit(ids, params, first=seen[tuple(ids)], thrifty=True))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"prompt {index}: {error}") from None
                seen[tuple(ids)] += params.n
            while self._pending:
                results.update(self.step())
        finally:
            self.cancel(*self._pending)
        return [results[request] for request in requests]

    def encode(self, prompt: Any) -> list[int]:
        """The token ids that a prompt is given to the model as."""
        return text.encode(prompt, self.tokenizer, self._vocab, self._context)

    def submit(self, prompt: Any, params: SamplingParams | None = None) -> int:
        """Queues one prompt, and returns the id under which `step` will give its completions."""
        return self._submit(self.encode(prompt), self._checked(params), first=0)

    def _longest_prompt(self, max_tokens: int) -> int:
        """The most tokens that `submit` takes."""
        capacity = self._core.capacity
        return self._context - 1 if capacity >= self._context else int(capacity) - max_tokens

    def _checked(self, params: SamplingParams | None) -> SamplingParams:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        text.check_ids(params.stop_token_ids, self._vocab, "stop token id")
        return params

    def _submit(self, ids: list[int], params: SamplingParams, first: int, thrifty: bool = False) -> int:
        limit = min(len(ids) + params.max_tokens, self._context)
        if limit > self._core.capacity:
            raise ValueError(
                f"the prompt and max_tokens come to {limit} tokens, but the cache holds "
                f"{self._core.capacity}: raise cache_bytes (--cache-gib) or lower max_tokens"
            )
        request = next(self._ids)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if params.seed is None else params.seed
        streams = stream_seeds(seed, ids, first, params.n)
        samples = [
            Sample(request, i, params, own, list(ids), limit, thrifty) for i, own in enumerate(streams)
        ]
        self._pending[request] = samples
        for start in range(0, params.n, self._max_batch):
            samples[start].forks = samples[start + 1 : start + self._max_batch]
            self._core.add(samples[start])
        return request

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self) -> dict[int, list[Completion]]:
        """Advances the running requests by a token, and returns the completions of those that finished."""
        if not self._pending:
            return {}
        before: list[tuple[Sample, int, list[Sample]]] = []
        try:
            draws = self._core.step()
            before = [(sample, len(sample.tokens), self._pending[sample.request]) for sample, _, _ in draws]
            return self._record(draws)
        except BaseException:  # Ctrl-C can land anywhere: undo the step, and distrust the cache
            for sample, length, group in before:
                sample.rewind(length)
                self._pending[sample.request] = group
            self._restart()
            raise

    def _record(self, draws: list[Draw]) -> dict[int, list[Completion]]:
        done = set()
        for sample, token, logp in draws:
            if token < 0:
                raise FloatingPointError(
                    f"the model's logits for request {sample.request} hold NaN or infinity: "
                    "its weights are probably broken"
                )
            sample.tokens.append(token)
            sample.logprobs.append(logp)
            sample.completion = self._completion(sample)
            if sample.completion:
                done.add(sample)
        if done:
            self._core.remove(done)
        return {
            request: [sample.completion for sample in self._pending.pop(request) if sample.completion]
            for request in sorted({sample.request for sample in done})
            if all(sample.completion for sample in self._pending[request])
        }

    def _completion(self, sample: Sample) -> Completion | None:
        params, last, start = sample.params, sample.tokens[-1], sample.prompt_length
        by_token = last in params.stop_token_ids or (last in self._eos and not params.ignore_eos)
        by_string = params.stop and text.ends_at_stop(sample.tokens[start:], params.stop, self.tokenizer)
        if not (by_token or by_string) and len(sample.tokens) < sample.limit:
            return None
        drawn = sample.tokens[start:]
        words = text.decode(
            drawn[:-1] if by_token else drawn, params.stop if by_string else (), self.tokenizer
        )
        reason = "stop" if by_token or by_string else "length"
        return Completion(drawn, sample.logprobs, words, reason, sample.tokens[:start])

    def _restart(self) -> None:
        self._core.clear()
        for _, samples in sorted(self._pending.items()):
            for sample in samples:
                if not sample.completion:
                    sample.forks = []
                    self._core.add(sample)

    def cancel(self, *requests: int) -> None:
        """Drops these requests and frees their pages. Ids that are not pending are ignored."""
        self._core.remove({sample for request in requests for sample in self._pending.pop(request, ())})

    def update_weights(self, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Copies in some or all weights, by their transformers names, and drops what the old ones cached."""
        tensors = self._weight_names.checked(named_tensors)
        self._core.reset()
        self._core.load(tensors)
        self.version += 1

    def release(self) -> None:
        """Gives the cache's memory back until the next step needs it."""
        self._core.release()

    @contextlib.contextmanager
    def _training(self, model: Model) -> Iterator[Callable[[], list[Tensor]]]:
        """Stands aside while `model` is updated. Calling what this yields says that the weights will change.

        That call lends out the memory of the engine's own copy, which is the size of the gradients and idle
        until it is rewritten from `model` on the way out.
        """
        changing = False

        def spare() -> list[Tensor]:
            nonlocal changing
            changing = True
            return self._core.weight_memory() if model.device == self.device else []

        self.release()
        try:
            yield spare
        except BaseException:
            if changing:
                self._core.load(dict(model.named_parameters()))
            raise
        if changing:
            self.update_weights(model.named_parameters())
