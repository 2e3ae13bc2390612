"""Episodes of several turns, by fastrl's collector and by loops around transformers.generate."""

import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from fastrl.bench.machine import peer
from fastrl.bench.players import task
from fastrl.bench.serving import CHECK_TOKENS, Turns
from fastrl.engine import Engine, SamplingParams
from fastrl.envs import Context, Env, Step
from fastrl.models.loading import load_model, load_tokenizer
from fastrl.rollout.arena import Limits
from fastrl.rollout.collector import Collector
from fastrl.types import Problem

MARK = "§"  # opens an observation, as a chat template's own tokens would

Script = list[str]  # an episode's observations


class Played(NamedTuple):
    token_ids: list[int]
    actions: list[tuple[int, int]]  # where each starts and ends


# (scripts, new tokens a turn, greedy) -> episodes
Play = Callable[[list[Script], int, bool], list[Played]]


class Scripted(Env):
    """An ordinary environment: it runs on a thread, and speaks text. Its seed chooses the script."""

    def __init__(self, scripts: list[Script]) -> None:
        self.scripts = scripts

    def reset(self, seed: int | None = None) -> tuple[Context, dict[str, Any]]:
        self.context, *self.rest = self.scripts[seed or 0]
        return Context(self.context), {}

    def step(self, action: str) -> Step:
        if not self.rest:
            return Step([], terminated=True)
        self.context += action + self.rest.pop(0)
        return Step(Context(self.context))


def scripted_agent(scripts: list[Script], endpoint: Any, problem: Problem) -> None:
    """What `Scripted` does, as an agent with a client of its own."""
    from openai import OpenAI

    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        context = ""
        for observation in scripts[problem.seed or 0]:
            context += observation
            context += client.completions.create(model=endpoint.model, prompt=context).choices[0].text


def by_agent(turns: Turns, length: int) -> None:
    from fastrl.serve.agents import AgentPlayer

    peer("openai")
    workload, current = turns.workload, list[Script]()
    engine = Engine.from_pretrained(workload.folder, "float32", workload.device)
    collector = Collector(engine, player=AgentPlayer(engine, partial(scripted_agent, current), Limits()))

    def collector_of(scripts: list[Script]) -> Collector:
        current[:] = scripts
        return collector

    _serve(turns, engine.tokenizer, partial(_collect, collector_of), length)


def by_collector(turns: Turns, length: int) -> None:
    workload = turns.workload
    engine = Engine.from_pretrained(workload.folder, "float32", workload.device)

    def collector_of(scripts: list[Script]) -> Collector:
        return Collector(engine, make_env=partial(Scripted, scripts))

    _serve(turns, engine.tokenizer, partial(_collect, collector_of), length)


def _collect(
    collector_of: Callable[[list[Script]], Collector], scripts: list[Script], tokens: int, greedy: bool
) -> list[Played]:
    collector = collector_of(scripts)
    collector.engine.release()  # as training does, so the cache's memory is faulted in afresh
    params = SamplingParams(max_tokens=tokens, temperature=float(not greedy), ignore_eos=True)
    episodes, _ = collector.collect([Problem("", seed=i) for i in range(len(scripts))], params)
    return [Played(list(e.token_ids), [(turn.start, turn.end) for turn in e.turns]) for e in episodes]


@torch.inference_mode()
def by_transformers(turns: Turns, length: int, keep: bool, static: bool) -> None:
    """All episodes in one batch with no padding. Ids are appended, so the history is tokenised only once."""
    workload, transformers = turns.workload, peer("transformers")
    model: Any = load_model(workload.folder, torch.float32).to(workload.device)
    model.generation_config = type(model.generation_config)()  # no end token, and none of the model's filters
    tokenizer: Any = load_tokenizer(workload.folder)

    def new_cache(tokens: int) -> Any:
        kind = (
            partial(transformers.StaticCache, max_cache_len=tokens) if static else transformers.DynamicCache
        )
        return kind(config=model.config)

    def play(scripts: list[Script], tokens: int, greedy: bool) -> list[Played]:
        options = {"max_new_tokens": tokens} | ({} if greedy else {"do_sample": True, "top_k": 0})
        ids = torch.empty(len(scripts), 0, dtype=torch.int64, device=workload.device)
        actions, cache = [], None
        for observations in zip(*scripts, strict=True):
            observed = ids.new_tensor(tokenizer(list(observations), add_special_tokens=False).input_ids)
            ids = torch.cat([ids, observed], 1)
            start = ids.shape[1]
            if cache is None or not keep:
                cache = new_cache((start + tokens) * (len(scripts[0]) if keep else 1))
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **options)
            tokenizer.batch_decode(ids[:, start:])  # an environment takes text
            actions.append((start, ids.shape[1]))
        return [Played(row, actions) for row in ids.tolist()]

    _serve(turns, tokenizer, play, length)


def _serve(turns: Turns, tokenizer: Any, play: Play, length: int) -> None:
    workload, words = turns.workload, task.words(turns.workload, tokenizer)
    marked = len(tokenizer.encode(MARK, add_special_tokens=False))

    def write(seed: int, episodes: int, length: int, tokens: int) -> list[Script]:
        draw = partial(random.Random(seed).choices, words, k=tokens - marked)
        return [[MARK + "".join(draw()) for _ in range(length)] for _ in range(episodes)]

    checked = play(write(0, 4, 3, CHECK_TOKENS), 3, True)
    play(write(1, workload.prompts, 2, marked + 1), 2, False)
    turns.ready({"greedy episodes": [episode.token_ids for episode in checked]})
    observed, said = workload.prompt_tokens, workload.new_tokens
    wanted = [
        (end - said, end) for end in range(observed + said, length * (observed + said) + 1, observed + said)
    ]
    for seed in itertools.count(2):
        scripts = write(seed, workload.prompts, length, observed)
        turns.begin()
        if [episode.actions for episode in play(scripts, said, False)] != [wanted] * workload.prompts:
            raise RuntimeError(f"not every episode has {length} turns of {observed} + {said} tokens")
        turns.end()
