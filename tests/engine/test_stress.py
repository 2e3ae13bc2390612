"""The real engine under random arrivals, cancellations, preemption and weight updates."""

import functools
import random

import tiny
from engine.helpers import build, check_pages, params
from hypothesis import example, given, settings
from hypothesis import strategies as st

ROOMY, LONGEST = 400, 64  # pages; tokens


@functools.cache
def model(seed):
    return tiny.model(seed=seed)


class Traffic:
    """Drives an engine, and notes the weights under which each token was drawn."""

    def __init__(self, pages, max_batch, max_rows, rng):
        self.engine, self.rng = build(model(0), pages, max_batch=max_batch), rng
        self.scheduler = self.engine._core.scheduler
        self.scheduler.max_rows = max(max_rows, max_batch)
        self.weights, self.texts, self.asked, self.done = 0, tiny.prompts(40, 40), {}, {}

    def submit(self):
        rng = self.rng
        stem = rng.choice(self.texts[-4:])[: rng.choice([0, 16, 17, 33, LONGEST, LONGEST])]
        prompt = (stem + [rng.randint(3, 6) for _ in range(rng.choice([0, 1, 9]))] or [3])[: LONGEST - 1]
        tokens = min(rng.randint(1, 20), LONGEST - len(prompt))
        asked = params(n=rng.choice([1, 1, 3]), max_tokens=tokens, seed=rng.randrange(3), top_p=0.95)
        request = self.engine.submit(prompt, asked)
        self.asked[request] = prompt, asked, {sample: [] for sample in self.engine._pending[request]}

    def cancel(self):
        self.engine.cancel(self.rng.randrange(len(self.asked) + 1))

    def update(self):
        self.weights = 1 - self.weights
        self.engine.update_weights(model(self.weights).named_parameters())

    def step(self):
        finished = self.engine.step()
        assert not finished.keys() & self.done.keys()
        self.done |= finished
        self.texts += [group[0].prompt_token_ids + group[0].token_ids for group in finished.values()]
        for _, _, samples in self.asked.values():
            for sample, weights in samples.items():
                weights += [self.weights] * (len(sample.logprobs) - len(weights))


def alone(engine, prompt, asked, index, weights):
    """One sample from an empty, roomy cache, with the weights changed before the same tokens."""
    request, current = engine.submit(prompt, asked), None
    for wanted in weights:
        if wanted != current:
            engine.update_weights(model(current := wanted).named_parameters())
        finished = engine.step()
    return finished[request][index]


def run(pages, max_batch, max_rows, seed):
    rng = random.Random(seed)
    traffic = Traffic(pages, max_batch, max_rows, rng)
    events = [traffic.submit, traffic.step, traffic.cancel, traffic.update, traffic.engine.release]
    for event in rng.choices(events, [12, 60, 3, 5, 1], k=90):
        event()
        check_pages(traffic.scheduler)
    waiting = set(traffic.engine._pending)
    for _ in range(3 * LONGEST * len(waiting)):
        if traffic.engine._pending:
            traffic.step()
    check_pages(traffic.scheduler)
    assert waiting <= traffic.done.keys()
    assert traffic.scheduler.pages.available == traffic.scheduler.pages.count

    roomy = build(model(0), ROOMY)
    for request, group in traffic.done.items():
        prompt, asked, samples = traffic.asked[request]
        assert group == [
            alone(roomy, prompt, asked, i, weights) for i, weights in enumerate(samples.values())
        ]
    return traffic


@settings(max_examples=15)
@given(
    pages=st.sampled_from([4, 5, 8, 20]),
    max_batch=st.sampled_from([2, 5, 20]),
    max_rows=st.sampled_from([7, 30, 1000]),
    seed=st.integers(0, 2**32),
)
@example(pages=ROOMY, max_batch=20, max_rows=1000, seed=0)
def test_no_page_leaks_and_every_bit_is_that_of_a_roomy_cache(pages, max_batch, max_rows, seed):
    run(pages, max_batch, max_rows, seed)


def test_the_traffic_does_preempt_cancel_and_change_weights_in_mid_sample():
    runs = [run(5, 5, 30, seed) for seed in range(3)]
    assert any(traffic.scheduler.preemptions for traffic in runs)
    assert any(traffic.asked.keys() - traffic.done.keys() for traffic in runs)
    versions = [w for traffic in runs for r in traffic.done for w in traffic.asked[r][2].values()]
    assert any(len(set(weights)) > 1 for weights in versions)
