"""The scheduler and its pages against a simulated cache, whose slots hold the prefix that wrote them."""

import random

import numpy as np
from engine.helpers import check_pages
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl import SamplingParams
from fastrl.engine.gpu_step import GpuStep, bucket
from fastrl.engine.requests import Sample
from fastrl.engine.scheduler import Scheduler
from fastrl.reference.paged import MAX_GROUP_ROWS, PAGE_SIZE


class Simulation:
    def __init__(self, pages, max_batch, max_rows, rng):
        self.scheduler, self.rng = Scheduler(pages, max_batch, max_rows), rng
        self.capacity = pages * PAGE_SIZE + 1
        self.cache = np.zeros((pages, PAGE_SIZE), np.int64)
        self.unfinished, self.history, self.requests = set(), [[]], 0
        self.finished = []

    def submit(self):
        rng = self.rng
        stem = rng.choice(self.history)[: rng.choice([0, 15, 16, 17, 32, 48, 99])]
        if self.finished and rng.random() < 0.5:  # the next turn of a conversation
            stem = rng.choice(self.finished)
        prompt = (stem + rng.choices([0, 1], k=rng.choice([0, 1, 5, 16, 40])) or [0])[: self.capacity - 1]
        limit = min(len(prompt) + rng.randint(1, 36), self.capacity)
        count = rng.randint(1, self.scheduler.max_batch)
        samples = [Sample(self.requests, i, SamplingParams(), 0, list(prompt), limit) for i in range(count)]
        samples[0].forks, samples[0].thrifty = samples[1:], rng.random() < 0.5
        self.scheduler.add(samples[0])
        self.unfinished.update(samples)
        self.history.append(samples[-1].tokens)
        self.requests += 1

    def cancel(self):
        request = self.rng.randint(0, self.requests)
        self.remove({sample for sample in self.unfinished if sample.request == request})

    def reset(self):
        self.scheduler.reset()
        self.cache[:] = 0

    def remove(self, samples):
        self.scheduler.remove(samples)
        self.unfinished -= samples
        self.finished += sorted(sample.tokens for sample in samples)

    def step(self):
        if not self.unfinished:
            return
        plan = self.scheduler.plan()
        assert 0 < plan.rows <= self.scheduler.max_rows
        assert len({sample for sample, _ in plan.draws}) == len(plan.draws) <= self.scheduler.max_batch
        self.compute(plan)
        for sample, _ in plan.draws:
            assert sample in self.unfinished
            sample.tokens.append(int(self.rng.random() < 0.1))  # so that samples often fill equal pages
        self.remove({s for s, _ in plan.draws if len(s.tokens) == s.limit or self.rng.random() < 0.02})

    def compute(self, plan):
        decoding = plan.rows == len(plan.spans) == len(plan.draws)
        step = GpuStep(*(x.numpy() for x in GpuStep.of(plan, bucket(plan.rows) if decoding else 0)))
        for source, copy in plan.copies:
            self.cache[copy] = self.cache[source]
        names = [prefix_names(sample.tokens[:end]) for sample, _, end in plan.spans]
        rows = list(zip(step.sequences[: plan.rows], step.positions[: plan.rows], strict=True))
        slots = step.slots[: plan.rows]
        assert len(set(slots)) == plan.rows
        self.cache.reshape(-1)[slots] = [names[line][position] for line, position in rows]
        for line, expected in enumerate(names):
            assert self.cache[step.page_table[line]].reshape(-1)[: len(expected)].tolist() == expected
        assert step.tokens[: plan.rows].tolist() == [plan.spans[i][0].tokens[at] for i, at in rows]
        for sample, row in plan.draws:
            line, position = rows[row]
            assert plan.spans[line][0].tokens[: position + 1] == sample.tokens
        assert (step.slots[plan.rows :] < 0).all()
        assert (step.positions[plan.rows :] < 0).all()
        check_groups(step)


def prefix_names(tokens):
    name = 1
    return [name := hash((name, token)) for token in tokens]


def check_groups(step):
    """What fastrl.reference.paged promises to kernels."""
    grouped = np.zeros(len(step.positions), bool)
    for first, count in step.groups[step.groups[:, 1] > 0]:
        rows, shared = slice(first, first + count), step.shared_pages[first]
        assert count <= MAX_GROUP_ROWS
        assert not grouped[rows].any()
        grouped[rows] = True
        assert (step.shared_pages[rows] == shared).all()
        assert (step.positions[rows] >= shared * PAGE_SIZE - 1).all()
        leading = step.page_table[step.sequences[rows], :shared]
        assert (leading == leading[0]).all()
    assert not step.shared_pages[~grouped].any()


@settings(max_examples=50)
@given(
    pages=st.sampled_from([1, 2, 3, 5, 8, 13, 40]),
    max_batch=st.sampled_from([1, 2, 5, 20]),
    max_rows=st.sampled_from([1, 7, 16, 50, 1000]),
    seed=st.integers(0, 2**32),
)
def test_rows_read_their_own_prefix_and_no_page_leaks(pages, max_batch, max_rows, seed):
    rng = random.Random(seed)
    run = Simulation(pages, max_batch, max_rows, rng)
    for event in rng.choices([run.submit, run.step, run.cancel, run.reset], [4, 50, 2, 1], k=70):
        event()
        check_pages(run.scheduler)
    # The oldest sample is never preempted, so each of its tokens is computed once.
    for _ in range(sum(sample.limit for sample in run.unfinished)):
        run.step()
    check_pages(run.scheduler)
    assert not run.unfinished
    assert not run.scheduler.waiting
    assert run.scheduler.pages.available == pages


def test_the_samples_of_a_prompt_are_grouped_for_the_gpu_kernels():
    scheduler = Scheduler(100, 32, 100)
    samples = [Sample(0, i, SamplingParams(), 0, [7] * 37, 99) for i in range(19)]
    samples[0].forks = samples[1:]
    scheduler.add(samples[0])
    for sample, _ in scheduler.plan().draws:
        sample.tokens.append(1)
    step = GpuStep.of(scheduler.plan(), bucket(19))
    assert step.groups.tolist() == [[0, 16], [16, 3]] + [[0, 0]] * 14
    assert step.shared_pages.tolist() == [2] * 19 + [0] * 13
