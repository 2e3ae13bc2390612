"""fastrl's engine under a trainer of TRL's."""

import contextlib
import random
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from fastrl.engine import Completion, Engine, SamplingParams
from fastrl.engine.building import resolve_dtype
from fastrl.integrations.trl._memory import footprint_of, plan
from fastrl.integrations.trl._settings import settings_of
from fastrl.integrations.trl._shared import Shared
from fastrl.integrations.trl._support import native_view
from fastrl.learner.sampler import update_by_layer
from fastrl.models import lora
from fastrl.models.families.parts import Unsupported
from fastrl.models.kept import KeptActivations
from fastrl.models.loading import Model

Rows = list[list[int]]
Logprobs = list[list[float]]

_ATTEMPTS = 4  # to draw again after a forbidden token, before the engine is given a list of all the others


def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """One completion for each of `prompts`, from the trainer's present weights and sampling settings.

    For `trl.GRPOTrainer(rollout_func=...)`. Raises ValueError on a model or a setting that it cannot honour.
    """
    prompt_ids, _, _ = trainer._tokenize_prompts(prompts)
    try:
        if trainer.use_vllm or trainer.use_transformers_continuous_batching:
            raise Unsupported("use_vllm or use_transformers_continuous_batching asks for another engine")
        completion_ids, logprobs = complete(trainer, prompt_ids, trainer.generation_config)
    except Unsupported as reason:
        raise ValueError(f"fastrl's rollout_func cannot serve this trainer: {reason}") from None
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}


def complete(trainer: Any, prompts: Rows, generation_config: Any) -> tuple[Rows, Logprobs]:
    """The tokens that follow each prompt, and their log-probabilities; or raises Unsupported."""
    params, suppressed, min_tokens, too_early = settings_of(trainer, generation_config)
    rows: tuple[Rows, Logprobs] = ([[] for _ in prompts], [[] for _ in prompts])
    with one_rollout(trainer) as sampler:
        sampler.follow(trainer, prompts, params.max_tokens)
        sampler.extend(prompts, *rows, params, min_tokens, too_early)
        sampler.extend(prompts, *rows, params, params.max_tokens, suppressed)
    return rows


@contextlib.contextmanager
def one_rollout(trainer: Any) -> Iterator["_Sampler"]:
    """Within it the weights are read once, and the cache stays, so a later turn finds the earlier ones."""
    sampler = _samplers.setdefault(trainer, _Sampler())
    sampler.depth += 1
    try:
        yield sampler
    finally:
        sampler.depth -= 1
        if not sampler.depth:
            sampler.release()


def lend(trainer: Any, view: Model) -> KeptActivations | None:
    """Lets a pass read the engine's weights if they are the view's, and returns what it may start from."""
    sampler = _samplers.get(trainer)
    return sampler.shared.lend(view) if sampler and sampler.shared else None


class _Sampler:
    """One trainer's engine and random stream."""

    def __init__(self) -> None:
        self.depth = 0  # of the blocks of `one_rollout` that are open
        self.shared: Shared | None = None  # unless the engine has a copy of its own
        self._engine: Any = None
        self._model: Any = None
        self._follows = False
        self._moment = ""
        self._seeds = random.Random()

    def follow(self, trainer: Any, prompts: Rows, max_tokens: int) -> None:
        view = None if self._follows else native_view(trainer, trainer.model)
        context, longest = trainer.model.config.max_position_embeddings, max(map(len, prompts), default=0)
        if longest + max_tokens > context:
            raise Unsupported(f"a prompt and its completion may overrun the context of {context} tokens")
        if view is not None:
            if trainer.model is not self._model or (self.shared and not self.shared.is_of(view)):
                self._engine = self.shared = self._model = None  # so that their memory is free for the plan
                self._engine, self.shared = _new_engine(trainer, prompts, max_tokens)
                self._model = trainer.model
            self._read_weights(view)
            self._follows = True
        if longest > self._engine.longest_prompt(max_tokens):
            raise Unsupported(f"a prompt of {longest} tokens and its completion exceed the engine's cache")
        # Keyed by the step, so that a resumed run draws what an unbroken one would.
        mode = trainer._step if trainer.model.training else "eval"
        moment = f"{trainer.args.seed} {trainer.accelerator.process_index} {trainer.state.global_step} {mode}"
        if moment != self._moment:
            self._moment = moment
            self._seeds.seed(moment)

    def release(self) -> None:
        """The backward pass needs the cache's memory."""
        if self._follows:
            self._follows = False
            self._engine.release()

    def extend(
        self,
        prompts: Rows,
        tokens: Rows,
        logprobs: Logprobs,
        params: SamplingParams,
        length: int,
        forbidden: frozenset[int],
    ) -> None:
        """Adds to each row until it stops or has `length` tokens, and never a forbidden one.

        With no filter, drawing again after such a token comes to the same as leaving it out.
        """
        stops = {*params.stop_token_ids}
        unfiltered = params.temperature > 0 and (params.top_k, params.top_p, params.min_p) == (0, 1, 0)
        forbidden = frozenset(token for token in forbidden if token < self._engine.vocab)
        params = replace(params, stop_token_ids=sorted(stops | forbidden))
        for attempt in range(_ATTEMPTS + 1):
            short = [i for i, row in enumerate(tokens) if len(row) < length and stops.isdisjoint(row[-1:])]
            if not short:
                return
            if forbidden and (attempt == _ATTEMPTS or not unfiltered):
                params = replace(params, allowed_token_ids=sorted({*range(self._engine.vocab)} - forbidden))
            requests = [(tuple(prompts[i] + tokens[i]), length - len(tokens[i])) for i in short]
            for i, drawn in zip(short, self._draw(requests, params), strict=True):
                kept = len(drawn.token_ids) - (drawn.token_ids[-1] in forbidden)
                tokens[i] += drawn.token_ids[:kept]
                logprobs[i] += drawn.logprobs[:kept]

    def _read_weights(self, view: Model) -> None:
        if self.shared:
            self._engine.forget()
            self.shared.refresh()
        else:
            update_by_layer(self._engine, lora.Merged(view, dict(view.named_parameters())))

    def _draw(self, rows: list[tuple[tuple[int, ...], int]], params: SamplingParams) -> list[Completion]:
        """One completion for each prompt and length. Equal rows form a group, wherever they stand."""
        params = replace(params, seed=self._seeds.getrandbits(62))
        requests: dict[tuple[tuple[int, ...], int], int] = {}
        groups: dict[int, list[Completion]] = {}
        try:
            for row, count in Counter(rows).items():
                requests[row] = self._engine.submit(row[0], replace(params, n=count, max_tokens=row[1]))
            while len(groups) < len(requests):
                groups |= self._engine.step()
        finally:
            self._engine.cancel(*requests.values())
        return [groups[requests[row]].pop() for row in rows]


_samplers: weakref.WeakKeyDictionary[Any, _Sampler] = weakref.WeakKeyDictionary()


def _new_engine(trainer: Any, prompts: Rows, max_tokens: int) -> tuple[Engine, Shared | None]:
    view = native_view(trainer, trainer.model)
    half = view.dtype == torch.bfloat16 or trainer.args.bf16
    # Any CPU gains from bfloat16 here, since a step takes as long as the weights take to read.
    fastest = torch.bfloat16 if view.device.type == "cpu" else resolve_dtype("auto", view.device)
    dtype = fastest if half else torch.float32
    chosen = plan(trainer, view, prompts, max_tokens, dtype)
    options: dict[str, Any] = {"dtype": dtype, "cache_bytes": chosen.cache_bytes or None}
    if footprint_of(trainer, view, dtype).shares:
        shared = Shared(view, dtype, chosen.kept_bytes)
        return Engine(view, working=shared.working, kept=shared.kept, **options), shared
    lora.remove_adapter(view)
    return Engine(view, **options), None
