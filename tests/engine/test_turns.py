"""A turn of a conversation computes what is new, and nothing else."""

import pytest
import tiny
from engine.helpers import assert_matches, build, drain, params, record_plans

from fastrl.envs import Env
from fastrl.rollout.collector import Collector
from fastrl.types import Problem


@pytest.mark.parametrize(("observed", "said"), [(1, 1), (5, 3), (16, 16), (16, 17), (21, 7)])
def test_a_turn_computes_only_its_own_tokens_in_a_cache_that_just_fits(observed, said):
    model, episodes, turns = tiny.model(), 4, 4
    engine = build(model, pages=episodes * (turns * (observed + said) // 16 + 2))
    plans, histories = record_plans(engine), [[]] * episodes
    for turn in range(turns):
        observations = tiny.prompts(*[observed] * episodes, seed=turn)
        requests = [
            engine.submit(history + observation, params(max_tokens=said))
            for history, observation in zip(histories, observations, strict=True)
        ]
        groups = list(map(drain(engine).get, requests))
        # The last token drawn has no keys and values until the next turn.
        assert sum(plan.rows for plan in plans) == episodes * (observed + said - (turn == 0))
        assert_matches(model, groups)
        histories = [reply.prompt_token_ids + reply.token_ids for (reply,) in groups]
        plans.clear()


def test_the_collector_computes_each_token_of_an_episode_once():
    class Numbers(Env):
        def reset(self, seed=None):
            self.turns = 0
            return [{"role": "system", "content": str(seed)}, {"role": "user", "content": "?"}], {}

        def step(self, action):
            self.turns += 1
            return (
                str(self.random.randrange(10 ** self.random.randint(1, 12))),
                0.0,
                self.turns == 4,
                False,
                {},
            )

    engine = build(tiny.model())
    engine.tokenizer = tiny.tokenizer()
    plans = record_plans(engine)
    problems = [Problem("", seed=seed) for seed in range(5)]
    episodes, _ = Collector(engine, make_env=Numbers).collect(problems, params(max_tokens=5))
    assert [(len(episode.turns), episode.branches) for episode in episodes] == [(4, ())] * 5
    assert sum(plan.rows for plan in plans) == sum(len(episode.token_ids) - 1 for episode in episodes)


def test_two_continuations_of_one_turn_do_not_write_into_the_same_page():
    model, (prompt, *observations) = tiny.model(), tiny.prompts(18, 3, 4)
    engine = build(model)
    ((reply,),) = engine.generate([prompt], params(max_tokens=3))
    assert_matches(model, engine.generate([prompt + reply.token_ids + o for o in observations], params(n=2)))


def test_generate_touches_little_memory_for_prefixes_that_may_never_return():
    engine = build(tiny.model(), pages=40, max_batch=4)
    engine.generate(tiny.prompts(*[20] * 40), params(max_tokens=2))
    assert engine._core.scheduler.pages._untouched <= 40 // 4 + 4 * 2
