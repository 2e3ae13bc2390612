import asyncio
import sys
import threading
import time

import pytest
import tiny
import torch

from fastrl import Engine, SamplingParams
from fastrl.envs import ChatEnv, Env, Partner, SlidingWindow, Tools, TurnLimit, make
from fastrl.envs.tools import Outage, Toolbox
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.rollout import Responder, collect

PARAMS = SamplingParams(n=2, max_tokens=4, seed=0)
MODEL = tiny.model()


@pytest.fixture
def engine():
    return Engine(MODEL, tiny.tokenizer())


class Count(Env):
    """Three turns, which pay 1, 2 and 3."""

    def reset(self, seed=None):
        self.seed, self.turn = seed, 0
        return f"start {seed}", {}

    def step(self, action):
        self.turn += 1
        self.pause()
        return f"turn {self.turn}", float(self.turn), self.turn == 3, False, {"success": self.turn == 3}

    def pause(self):
        pass


def oracle_logprobs(trajectory):
    """From transformers, one branch at a time."""
    values = []
    for ids, actions in trajectory.sequences():
        table = tiny.logprobs(MODEL, ids[:1], ids[1:])
        values += [table[position - 1, ids[position]].item() for position in actions]
    return values


@pytest.mark.parametrize("window", [None, 1])
@torch.no_grad()
def test_sampler_learner_and_transformers_agree_on_every_turn(engine, window):
    episodes = collect(engine, lambda: Count().append_transform(SlidingWindow(window or 9)), [0, 1], PARAMS)
    assert [t.group for t in episodes] == [0, 0, 1, 1]
    assert len({tuple(t.token_ids) for t in episodes}) == 4
    for episode in episodes:
        assert [turn.reward for turn in episode.turns] == [1, 2, 3]
        assert len(episode.branches) == (1 if window else 0)
        assert episode.terminated
        assert episode.logprobs == pytest.approx(oracle_logprobs(episode), abs=1e-4)
    for budget in (1, 10_000):
        for batch in pack(episodes, budget):
            for row, member in zip(packed_logprobs(MODEL, batch)[0], batch.members, strict=True):
                sampled = episodes[member].logprobs
                assert row[: len(sampled)].tolist() == pytest.approx(sampled, abs=1e-4)


@torch.no_grad()
def test_a_gem_observation_wrapper_makes_branches(engine):
    pytest.importorskip("gem")

    def env():
        game = make("gem:game:GuessTheNumber-v0-easy", wrappers="concat", max_history_length=1)
        step = game.step
        guesses = iter(range(11, 20))  # valid and never right, whatever the random model says
        game.step = lambda action: step(f"\\boxed{{{next(guesses)}}}")
        return game

    large = Engine(tiny.model(max_position_embeddings=2048), tiny.tokenizer())
    (episode,) = collect(large, env, [0], SamplingParams(max_tokens=3, seed=0))
    assert len(episode.turns) == 4
    assert len(episode.branches) == 3
    assert episode.logprobs == pytest.approx(oracle_logprobs(episode), abs=1e-4)


def test_samples_depend_on_neither_timing_nor_threads(engine):
    class Uneven(Count):
        def pause(self):
            time.sleep(0.01 * (self.seed % 3))

    class Inline(Count):
        inline = True

    uneven, inline = (collect(engine, env, range(4), PARAMS) for env in (Uneven, Inline))
    assert [t.token_ids for t in uneven] == [t.token_ids for t in inline]


def test_there_is_no_barrier_between_turns(engine):
    other_finished = threading.Event()

    class Waits(Count):
        def pause(self):
            if self.seed == 0:
                assert other_finished.wait(30)
            elif self.turn == 3:
                other_finished.set()

    assert [t.reward for t in collect(engine, Waits, [0, 1], SamplingParams(max_tokens=2))] == [6, 6]


def test_no_more_calls_than_workers_run_at_once(engine):
    running, most = set(), []

    class Counts(Count):
        def pause(self):
            running.add(self)
            time.sleep(0.005)
            most.append(len(running))
            running.remove(self)

    assert all(t.reward == 6 for t in collect(engine, Counts, range(4), PARAMS, workers=2))
    assert max(most) == 2


def spin():
    while True:
        pass


def down():
    raise Outage("for good", retry_after=float("inf"))


FAULTS = {
    "ZeroDivisionError": lambda: 1 / 0,
    "SystemExit": lambda: sys.exit(1),
    "Outage: tool down": lambda: Toolbox([down]).run('{"name": "down", "arguments": {}}'),
    "TimeoutError: no answer in 2 s": spin,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_crash_or_a_hang_loses_one_episode(engine, cause):
    closed = []

    class Faulty(Count):
        def pause(self):
            if (self.seed, self.turn) == (1, 2):
                FAULTS[cause]()

        def close(self):
            closed.append(getattr(self, "seed", None))

    with pytest.warns(RuntimeWarning, match=f"an episode was lost to {cause}"):
        episodes = collect(engine, Faulty, range(3), SamplingParams(max_tokens=1), timeout=2)
    assert [t.reward for t in episodes] == [6, None, 6]
    assert episodes[1].info["error"].startswith(cause)
    assert {0, 1, 2} <= {*closed}
    for thread in threading.enumerate():
        if thread.name == "fastrl-env":
            thread.join(30)
            assert not thread.is_alive()
    assert not engine._pending


def test_async_environments_overlap(engine):
    arrived = []

    class Meets(Count):
        async def step(self, action):
            arrived.append(self)
            while len(arrived) < 4:
                await asyncio.sleep(0.001)
            return "", 1.0, True, False, {}

    assert [t.reward for t in collect(engine, Meets, [0, 1], PARAMS)] == [1] * 4


def test_a_full_context_truncates_the_episode(engine):
    class Wordy(Count):
        def step(self, action):
            return "x" * 90, 1.0, False, False, {}

    for episode in collect(engine, Wordy, [0], PARAMS):
        assert (episode.terminated, episode.info["overflow"], episode.reward) == (False, True, 3)
        assert len(episode.token_ids) == 255


def test_an_opening_that_cannot_fit_is_named(engine):
    class Huge(Count):
        def reset(self, seed=None):
            return "x" * 300, {}

    with pytest.warns(
        RuntimeWarning, match="first observation has 3.. tokens, and the model has room for 255"
    ):
        assert collect(engine, Huge, [0])[0].reward is None


def test_a_truncated_episode_keeps_its_last_observation(engine):
    (episode,) = collect(engine, Count, [0], SamplingParams(max_tokens=2), max_turns=2)
    assert (episode.terminated, len(episode.turns)) == (False, 2)
    assert "turn 2" in tiny.tokenizer().decode(episode.token_ids[episode.turns[-1].end :])


def test_a_malformed_tool_call_is_an_observation():
    class Scripted(ChatEnv):
        def step(self, action):
            broken = self.env.seed == 2 and self.turn == 0
            return super().step(
                '<tool_call>{"name": "calculator", "arguments": {"expr": "2+' if broken else "x"
            )

    large = Engine(tiny.model(max_position_embeddings=2048), tiny.tokenizer())
    episodes = collect(large, lambda: Scripted(Count()).append_transform(Tools("calculator")), range(4))
    assert [(t.reward, len(t.turns)) for t in episodes] == [(6, 3), (6, 3), (6, 4), (6, 3)]
    assert episodes[2].info["metrics"]["tool_errors"] == 1


def test_a_model_can_play_the_partner(engine):
    params = SamplingParams(max_tokens=3, temperature=0)
    partner = Responder(Engine(MODEL, tiny.tokenizer()), params)

    def env():
        return Count().append_transform(Partner(partner)).append_transform(TurnLimit(1))

    for episode in collect(engine, env, range(3), PARAMS):
        (opening,), (said, reply) = episode.info["prompt"], episode.info["completion"]
        view = [{"role": "user", "content": "Begin the conversation."}]
        view += [opening | {"role": "assistant"}, said | {"role": "user", "content": said["content"].strip()}]
        assert reply["content"] == f"turn 1\n\n{engine.generate([view], params)[0][0].text.strip()}"


def test_an_instance_is_refused(engine):
    with pytest.raises(TypeError, match="each episode needs a new environment"):
        collect(engine, Count(), [0])


@pytest.mark.filterwarnings("ignore:fastrl. an episode was lost")
def test_an_environment_that_fails_the_first_time_it_is_made_does_not_stop_the_run(engine):
    made = []

    def flaky():
        made.append(None)
        if len(made) == 1:
            raise OSError("not yet")
        return Count()

    assert [t.reward for t in collect(engine, flaky, [0], PARAMS)] == [6, 6]


@pytest.mark.filterwarnings("ignore:fastrl. an episode was lost")
def test_an_async_call_that_hangs_is_cancelled(engine):
    cancelled = threading.Event()

    class Hangs(Count):
        async def step(self, action):
            try:
                await asyncio.sleep(1000)
            finally:
                cancelled.set()

    collect(engine, Hangs, [0], SamplingParams(max_tokens=1), timeout=1)
    assert cancelled.wait(30)


def test_only_environments_that_promise_it_run_inline(engine):
    made, threads = [], set()

    class Waits(Count):
        def pause(self):
            threads.add(threading.current_thread())

    def mixture():
        made.append(Waits() if made else make("nim"))
        return made[-1]

    collect(engine, mixture, [0], PARAMS)
    assert threads
    assert threading.current_thread() not in threads


@torch.no_grad()
def test_a_small_cache_changes_no_episode_that_fits(engine):
    # A page's size depends on the CPU's vector width.
    small = Engine(MODEL, tiny.tokenizer(), cache_bytes=8 * engine._core.runner.layout.page_bytes)
    evicted, kept = (collect(one, Count, range(8), PARAMS) for one in (small, engine))
    assert [t.token_ids for t in evicted] == [t.token_ids for t in kept]
    assert evicted[-1].logprobs == pytest.approx(oracle_logprobs(evicted[-1]), abs=1e-4)
