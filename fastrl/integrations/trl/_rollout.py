"""fastrl's engine under a GRPOTrainer."""

import dataclasses
import random
import weakref
from collections import Counter
from typing import Any

import torch
import trl

from fastrl.engine import Completion, Engine, SamplingParams
from fastrl.integrations.trl._settings import Unsupported, sampling_params
from fastrl.integrations.trl._support import model_obstacle

Rows = list[list[int]]
Logprobs = list[list[float | None]]

_ATTEMPTS = 8  # to draw past an end token, before transformers takes over


def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """One completion for each of `prompts`, from the trainer's present weights and sampling settings.

    For `trl.GRPOTrainer(rollout_func=...)`. Raises ValueError on a model or a setting that it cannot honour.
    """
    prompt_ids, _, _ = trainer._tokenize_prompts(prompts)
    try:
        completion_ids, logprobs = complete(trainer, prompt_ids)
    except Unsupported as reason:
        raise ValueError(f"fastrl's rollout_func cannot serve this trainer: {reason}") from None
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}


def complete(trainer: Any, prompts: Rows) -> tuple[Rows, Logprobs]:
    """The tokens that follow each prompt, and their log-probabilities; or raises Unsupported."""
    params, full_length = sampling_params(trainer)
    if reason := model_obstacle(trainer, trainer.model):
        raise Unsupported(reason)
    context = trainer.model.config.max_position_embeddings
    if max(map(len, prompts), default=0) + params.max_tokens > context:
        raise Unsupported(f"a prompt and its completion may overrun the model's context of {context} tokens")

    if trainer not in _samplers:
        _samplers[trainer] = _Sampler()
    sampler = _samplers[trainer]
    engine = sampler.follow(trainer)
    try:
        if full_length:
            return _at_full_length(trainer, sampler, prompts, params)
        drawn = sampler.draw(prompts, params)
        return [row.token_ids for row in drawn], [[*row.logprobs] for row in drawn]
    finally:
        engine.release()  # the backward pass needs the memory


class _Sampler:
    """One trainer's engine and random stream."""

    def __init__(self) -> None:
        self._model: Any = None
        self._moment = ""
        self._seeds = random.Random()

    def follow(self, trainer: Any) -> Engine:
        model = trainer.model
        if model is self._model:
            self._engine.update_weights(model.named_parameters())
        else:
            half = model.dtype == torch.bfloat16 or trainer.args.bf16
            dtype = "auto" if half else "float32"
            self._engine: Engine = Engine(model, dtype=dtype)
            self._model = model
        # Keyed by the step, so that a resumed run draws what an unbroken one would.
        mode = trainer._step if model.training else "eval"
        moment = f"{trainer.args.seed} {trainer.accelerator.process_index} {trainer.state.global_step} {mode}"
        if moment != self._moment:
            self._moment = moment
            self._seeds.seed(moment)
        return self._engine

    def draw(self, prompts: Rows, params: SamplingParams) -> list[Completion]:
        """One completion for each row. Equal rows form a group, wherever they stand."""
        params = dataclasses.replace(params, seed=self._seeds.getrandbits(62))
        requests: dict[tuple[int, ...], int] = {}
        groups: dict[int, list[Completion]] = {}
        try:
            for prompt, count in Counter(map(tuple, prompts)).items():
                requests[prompt] = self._engine.submit(prompt, dataclasses.replace(params, n=count))
            while len(groups) < len(requests):
                groups |= self._engine.step()
        finally:
            self._engine.cancel(*requests.values())
        return [groups[requests[tuple(prompt)]].pop() for prompt in prompts]


_samplers: weakref.WeakKeyDictionary[Any, _Sampler] = weakref.WeakKeyDictionary()


def _at_full_length(
    trainer: Any, sampler: _Sampler, prompts: Rows, params: SamplingParams
) -> tuple[Rows, Logprobs]:
    """As under min_new_tokens, which forbids the end tokens: drawing again after one comes to the same."""
    length = params.max_tokens
    tokens: Rows = [[] for _ in prompts]
    logprobs: Logprobs = [[] for _ in prompts]
    for attempt in range(_ATTEMPTS + 1):
        short = [i for i, row in enumerate(tokens) if len(row) < length]
        if not short:
            break
        starts = [prompts[i] + tokens[i] for i in short]
        if attempt == _ATTEMPTS:  # the model all but insists on ending
            rests = trl.GRPOTrainer._generate_single_turn(trainer, starts, None, {}, 1)[0]
            for i, rest in zip(short, rests, strict=True):
                tokens[i] += rest
                logprobs[i] += [None] * len(rest)
        else:
            missing = dataclasses.replace(params, max_tokens=length - min(len(tokens[i]) for i in short))
            for i, drawn in zip(short, sampler.draw(starts, missing), strict=True):
                kept = len(drawn.token_ids) - (drawn.finish_reason == "stop")
                tokens[i] += drawn.token_ids[:kept]
                logprobs[i] += drawn.logprobs[:kept]
    return [row[:length] for row in tokens], [row[:length] for row in logprobs]
