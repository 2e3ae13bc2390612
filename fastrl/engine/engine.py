"""The engine's public face: requests in, completions out."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl.engine import text
from fastrl.engine.building import build_core, resolve_dtype
from fastrl.engine.native_core import NativeCore
from fastrl.engine.requests import Completion, Sample, SamplingParams, stream_seeds
from fastrl.models.loading import Model, Tokenizer, load_model, load_tokenizer, resolve_device
from fastrl.ops import _checks as check


class Engine:
    """Generates from its own copy of a transformers model's weights. Use it from one thread at a time."""

    @torch.inference_mode(False)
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
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                "model must be a transformers model; for a name or a folder use Engine.from_pretrained"
            )
        self.tokenizer = tokenizer
        self.device = model.device if device == "auto" else resolve_device(device)
        self.dtype = resolve_dtype(dtype, self.device)
        self.version = 0  # of the weights: update_weights counts it up
        self._max_batch = int(check.number("max_batch", max_batch, 1, 1 << 16))
        budget = None if cache_bytes is None else int(check.number("cache_bytes", cache_bytes, 1, 2**62))
        self._core = build_core(model, self.dtype, self.device, self._max_batch, budget)
        self.native = isinstance(self._core, NativeCore)

        self._vocab = len(model.get_input_embeddings().weight)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        eos = [model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
        self._eos = {token for ids in eos for token in (ids if isinstance(ids, list) else [ids])}
        first_name: dict[int, str] = {}  # a tied tensor has two
        self._tensors = {
            name: (first_name.setdefault(id(tensor), name), tensor.shape)
            for name, tensor in model.state_dict(keep_vars=True).items()
        }
        self._ids = itertools.count()
        self._unfinished: dict[int, set[Sample]] = {}
        self._completions: dict[int, dict[int, Completion]] = {}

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
        model, tokenizer = load_model(name_or_folder, "auto"), load_tokenizer(name_or_folder)
        return cls(model, tokenizer, dtype=dtype, device=device, max_batch=max_batch, cache_bytes=cache_bytes)

    def generate(
        self, prompts: Sequence[Any], params: SamplingParams | None = None
    ) -> list[list[Completion]]:
        """`params.n` completions of each prompt: a string, a list of chat messages or a list of token ids."""
        if self._unfinished:
            raise RuntimeError(
                "generate cannot run while submitted requests are unfinished: step or cancel them"
            )
        params = params or SamplingParams()
        if isinstance(prompts, str) or (len(prompts) > 0 and isinstance(next(iter(prompts)), Mapping)):
            prompts = [prompts]
        requests, seen, results = [], Counter[tuple[int, ...]](), {}
        try:
            for index, prompt in enumerate(prompts):
                try:
                    ids = self.encode(prompt)
                    # A repeated prompt gets further samples, and not the same ones again.
                    requests.append(self._submit(ids, params, first=seen[tuple(ids)]))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"prompt {index}: {error}") from None
                seen[tuple(ids)] += params.n
            while self._unfinished:
                results.update(self.step())
        finally:
            if self._unfinished:
                self.cancel(*self._unfinished)
        return [results[request] for request in requests]

    def encode(self, prompt: Any) -> list[int]:
        """The token ids that a prompt is given to the model as."""
        return text.encode(prompt, self.tokenizer, self._vocab, self._context)

    def submit(self, prompt: Any, params: SamplingParams | None = None) -> int:
        """Queues one prompt, and returns the id under which `step` will give its completions."""
        return self._submit(self.encode(prompt), params or SamplingParams(), first=0)

    def _submit(self, ids: list[int], params: SamplingParams, first: int) -> int:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        limit = min(len(ids) + params.max_tokens, self._context)
        if limit > self._core.capacity:
            raise ValueError(
                f"the prompt and max_tokens come to {limit} tokens, but the cache holds {self._core.capacity}: "
                "raise cache_bytes or lower max_tokens"
            )
        request = next(self._ids)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if params.seed is None else params.seed
        streams = stream_seeds(seed, ids, first, params.n)
        samples = [Sample(request, i, params, stream, list(ids), limit) for i, stream in enumerate(streams)]
        self._unfinished[request], self._completions[request] = set(samples), {}
        for start in range(0, params.n, self._max_batch):
            samples[start].forks = samples[start + 1 : start + self._max_batch]
            self._core.add(samples[start])
        return request

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self) -> dict[int, list[Completion]]:
        """Advances the running requests by a token, and returns the completions of those that finished."""
        if not self._unfinished:
            return {}
        try:
            return self._step()
        except BaseException:
            self._restart()  # the cache may be half written
            raise

    def _step(self) -> dict[int, list[Completion]]:
        draws = self._core.step()
        if any(token < 0 for _, token, _ in draws):
            raise FloatingPointError(
                "the model's logits hold NaN or infinity: its weights are probably broken"
            )
        done, finished = set(), {}
        for sample, token, logp in draws:
            sample.tokens.append(token)
            sample.logprobs.append(logp)
            if completion := self._completion(sample):
                done.add(sample)
                self._completions[sample.request][sample.index] = completion
                self._unfinished[sample.request].remove(sample)
                if not self._unfinished[sample.request]:
                    del self._unfinished[sample.request]
                    finished[sample.request] = [
                        c for _, c in sorted(self._completions.pop(sample.request).items())
                    ]
        if done:
            self._core.remove(done)
        return finished

    def _completion(self, sample: Sample) -> Completion | None:
        params, last, start = sample.params, sample.tokens[-1], len(sample.tokens) - len(sample.logprobs)
        by_token = last in params.stop_token_ids or (last in self._eos and not params.ignore_eos)
        stopped = by_token or (
            params.stop and text.ends_at_stop(sample.tokens[start:], params.stop, self.tokenizer)
        )
        if not stopped and len(sample.tokens) < sample.limit:
            return None
        drawn = sample.tokens[start:]
        words = text.decode(drawn[:-1] if by_token else drawn, params.stop, self.tokenizer)
        return Completion(
            drawn, sample.logprobs, words, "stop" if stopped else "length", sample.tokens[:start]
        )

    def _restart(self) -> None:
        self._core.clear()
        for samples in self._unfinished.values():
            for sample in sorted(samples, key=lambda sample: sample.index):
                sample.forks = []
                self._core.add(sample)

    def cancel(self, *requests: int) -> None:
        """Drops these requests and frees their pages. Ids that are not pending are ignored."""
        self._core.remove({sample for request in requests for sample in self._unfinished.pop(request, ())})
        for request in requests:
            self._completions.pop(request, None)

    def update_weights(self, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Copies in some or all weights, by their transformers names, and drops what the old ones cached."""
        tensors = {}
        for name, tensor in dict(named_tensors).items():
            if name not in self._tensors:
                raise ValueError(f"the model has no weight named {name!r}")
            own_name, shape = self._tensors[name]
            check.tensor(name, tensor, check.NUMBERS, shape)
            if name == own_name or own_name not in tensors:
                tensors[own_name] = tensor
        self._core.reset()
        self._core.load(tensors)
        self.version += 1

    def release(self) -> None:
        """Gives the cache's memory back until the next step needs it."""
        self._core.release()
