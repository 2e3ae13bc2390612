"""The scheduler and its pages against a simulated cache, whose slots hold the prefix that wrote them."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from engine.helpers import check_pages
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl import SamplingParams
from fastrl.engine.cache import Sizes
from fastrl.engine.gpu_step import Shape, StepBuffer
from fastrl.engine.requests import Sample
from fastrl.engine.routing import Routing
from fastrl.engine.scheduler import Scheduler
from fastrl.engine.step import Step, page_table
from fastrl.reference.paged import MAX_GROUP_ROWS, MAX_TILE_ROWS, PAGE_SIZE


def written(plan, sizes):
    """What the GPU's kernels would read, over the leftovers of another step."""
    buffer = StepBuffer(Shape.of(1000, 32, prefill=True), sizes, sizes.pages, torch.device("cpu"))
    buffer.words.fill_(12345)
    shape, words = buffer.write(plan, Step.of(plan, sizes))
    rows, draws, tiles = shape
    buffer.words[words:] = 54321  # these are not sent
    lengths = dict.fromkeys(
        ("tokens", "positions", "sequences", "slots", "window_sequences", "window_slots"), rows
    )
    lengths |= {"window_copies": len(plan.window_copies), "runs": shape.runs}
    lengths |= {"groups": draws // 2, "tiles": tiles, "copies": len(plan.copies), "pages": None}
    arrays = {name: x[: lengths.get(name, draws)].numpy() for name, x in buffer.fields.items()}
    return SimpleNamespace(**arrays, page_table=page_table(buffer.fields["pages"], sizes.pages).numpy())


class Simulation:
    """With `ahead`, a step's draws reach their samples only after the next step has been planned."""

    def __init__(self, sizes, max_batch, max_rows, ahead, rng):
        self.scheduler, self.ahead, self.rng = Scheduler(sizes, max_batch, max_rows), ahead, rng
        self.sizes, self.capacity, self.routing = sizes, sizes.capacity, Routing(sizes.pages, (1, 1))
        self.cache, self.windows = (np.zeros((pages, PAGE_SIZE), np.int64) for pages in sizes[:2])
        self.states = np.zeros(sizes.states, np.int64)
        self.unfinished, self.history, self.requests = set(), [[]], 0
        self.finished, self.started, self.latest = [], None, []

    def submit(self):
        rng = self.rng
        stem = rng.choice(self.history)[: rng.choice([0, 15, 16, 17, 32, 48, 99])]
        if self.finished and rng.random() < 0.5:  # the next turn of a conversation
            stem = rng.choice(self.finished)
        prompt = (stem + rng.choices([0, 1], k=rng.choice([0, 1, 5, 16, 40])) or [0])[: self.capacity - 1]
        limit = min(len(prompt) + rng.randint(1, 36), self.capacity)
        given = rng.choices([0, 1], k=limit - len(prompt)) if rng.random() < 0.2 else []
        samples = [
            Sample(self.requests, i, SamplingParams(), 0, prompt + given, limit, given=len(given))
            for i in range(1 if given else rng.randint(1, self.scheduler.max_batch))
        ]
        samples[0].forks, samples[0].evict_early = samples[1:], rng.random() < 0.5
        self.scheduler.add(samples[0])
        self.unfinished.update(samples)
        self.history.append(samples[-1].tokens)
        self.requests += 1

    def cancel(self):
        request = self.rng.randint(0, self.requests)
        self.remove(sorted((s for s in self.unfinished if s.request == request), key=lambda s: s.index))

    def reset(self):
        self.scheduler.reset()
        self.cache[:], self.windows[:], self.states[:], self.started = 0, 0, 0, None

    def remove(self, samples):
        self.scheduler.remove(samples)
        self.unfinished -= set(samples)
        self.finished += sorted(sample.tokens for sample in samples)

    def step(self):
        if not self.unfinished:
            return
        read = self.start() if self.started is None else self.started
        self.started = self.start() if self.ahead else None
        draws = [draw for draw in read() if draw[0] in self.unfinished] if read else []
        for sample, context, token in draws:
            assert context == sample.tokens[: sample.length]
            sample.logprobs.append(0.0)
            sample.tokens += [] if sample.given else [token]
        drawn = dict.fromkeys(sample for sample, _, _ in draws)
        for sample in drawn:
            expected = np.array(prefix_names(sample.tokens[: sample.length - 1])).astype(np.int16)
            assert self.routing.of(sample).flatten().tolist() == expected.tolist()
        self.remove([s for s in drawn if s.length == s.limit or (not s.given and self.rng.random() < 0.02)])

    def start(self):
        """Runs a step. Each draw comes with the tokens that its row saw."""
        plan = self.scheduler.plan()
        assert plan.rows or (self.ahead and self.scheduler.running)
        if not plan.rows:
            return None
        assert plan.rows <= self.scheduler.max_rows
        assert len(plan.draws) <= self.scheduler.max_batch
        step = written(plan, self.sizes)
        for source, copy in step.copies:
            self.cache[copy] = self.cache[source]
        owners = plan.decoding + [sample for sample, rows in plan.spans for _ in range(rows)]
        contexts = [
            [*sample.tokens[:position], self.latest[~token] if token < 0 else token]
            for sample, position, token in zip(owners, step.positions, step.tokens.tolist(), strict=False)
        ]
        assert len(set(step.slots[: plan.rows])) == plan.rows
        self.cache.reshape(-1)[step.slots[: plan.rows]] = [prefix_names(tokens)[-1] for tokens in contexts]
        for row in {sample: row for row, sample in enumerate(owners)}.values():
            pages = step.page_table[step.sequences[row], : step.positions[row] // PAGE_SIZE + 1]
            assert self.cache[pages].reshape(-1)[: len(contexts[row])].tolist() == prefix_names(contexts[row])
        assert (step.slots[plan.rows :] < 0).all()
        assert (step.positions[plan.rows :] < 0).all()
        if self.sizes.window:
            self.slide(step, contexts, owners)
        if self.sizes.states:
            self.recur(plan, step, contexts)
        check_groups(step)
        check_tiles(step, len(plan.decoding), plan.rows)
        rows = step.draw_rows[: len(plan.draws)]
        assert step.counters[: len(rows)].tolist() == [len(contexts[row]) for row in rows]
        self.latest = [int(self.rng.random() < 0.1) for _ in rows]  # so that samples often fill equal pages
        draws = list(zip(plan.draws, [contexts[row] for row in rows], self.latest, strict=True))
        record = (plan, Step.of(plan, self.sizes), self.cache.reshape(-1, 1, 1)[step.slots[: plan.rows]])
        return lambda: self.routing.record(*record) or draws

    def slide(self, step, contexts, owners):
        for source, copy in step.window_copies:
            self.windows[copy] = self.windows[source]
        slots = step.window_slots[: len(contexts)]
        assert len(set(slots)) == len(slots)
        self.windows.reshape(-1)[slots] = self.cache.reshape(-1)[step.slots[: len(slots)]]
        ends = (dict(zip(owners[::way], range(len(owners))[::way], strict=True)).values() for way in (1, -1))
        for row in set().union(*ends):
            seen = np.arange(len(contexts[row]))[-self.sizes.window :]
            pages = step.page_table[step.window_sequences[row], seen // PAGE_SIZE]
            assert self.windows[pages, seen % PAGE_SIZE].tolist() == prefix_names(contexts[row])[seen[0] :]

    def recur(self, plan, step, contexts):
        for source, copy in plan.state_copies:
            self.states[copy] = self.states[source]
        runs = step.runs[step.runs[:, 1] > 0]
        assert [row for first, count, *_ in runs for row in range(first, first + count)] == list(
            range(plan.rows)
        )
        slots = [*runs[:, 2], *runs[runs[:, 3] > 0, 4]]
        assert len(set(slots)) == len(slots)
        for first, count, slot, snapshot_rows, snapshot in runs:
            names = prefix_names(contexts[first + count - 1])
            assert count == len(names) or self.states[slot] == names[-count - 1]
            self.states[slot] = names[-1]
            if snapshot_rows:
                self.states[snapshot] = names[-count:][snapshot_rows - 1]


def prefix_names(tokens):
    name = 1
    return [name := hash((name, token)) for token in tokens]


def check_groups(step):
    """What fastrl.reference.paged promises to kernels."""
    grouped = np.zeros(len(step.shared_pages), bool)
    for first, count in step.groups[step.groups[:, 1] > 0]:
        rows, shared = slice(first, first + count), step.shared_pages[first]
        assert count <= MAX_GROUP_ROWS
        assert not grouped[rows].any()
        grouped[rows] = True
        assert (step.shared_pages[rows] == shared).all()
        assert (step.decode_positions[rows] >= shared * PAGE_SIZE - 1).all()
        for sequences in (step.sequences, step.window_sequences):
            leading = step.page_table[sequences[rows], :shared]
            assert (leading == leading[:1]).all()
    assert not step.shared_pages[~grouped].any()


def check_tiles(step, decoding, rows):
    assert step.decode_positions[:decoding].tolist() == step.positions[:decoding].tolist()
    assert (step.decode_positions[decoding:] < 0).all()
    tiles = sorted((first, first + count) for first, count in step.tiles if count)
    assert [row for tile in tiles for row in range(*tile)] == list(range(decoding, rows))
    for first, end in tiles:
        assert end - first <= MAX_TILE_ROWS
        assert len(set(step.sequences[first:end])) == 1
        assert (np.diff(step.positions[first:end]) == 1).all()


@settings(max_examples=100)
@given(
    pages=st.sampled_from([1, 2, 3, 5, 8, 13, 40]),
    window=st.sampled_from([(0, 0), (0, 0), (1, 1), (1, 40), (2, 5), (3, 16), (4, 17), (6, 33), (40, 20)]),
    states=st.sampled_from([0, 0, 1, 2, 7, 50]),
    max_batch=st.sampled_from([1, 2, 5, 20]),
    max_rows=st.sampled_from([1, 7, 16, 50, 1000]),
    ahead=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_rows_read_their_own_prefix_and_no_page_leaks(
    pages, window, states, max_batch, max_rows, ahead, seed
):
    rng = random.Random(seed)
    run = Simulation(Sizes(pages, min(pages, window[0]), states, window[1]), max_batch, max_rows, ahead, rng)
    for event in rng.choices([run.submit, run.step, run.cancel, run.reset], [4, 50, 2, 1], k=70):
        event()
        check_pages(run.scheduler)
    # The oldest sample is never preempted, so each of its tokens is computed once.
    for _ in range(sum(2 + sample.limit for sample in run.unfinished)):
        run.step()
    check_pages(run.scheduler)
    assert not run.unfinished
    assert not run.scheduler.waiting
    assert run.scheduler.pages.available == pages


def test_the_samples_of_a_prompt_are_grouped_for_the_gpu_kernels():
    scheduler = Scheduler(Sizes(100), 32, 100)
    samples = [Sample(0, i, SamplingParams(), 0, [7] * 37, 99) for i in range(19)]
    samples[0].forks = samples[1:]
    scheduler.add(samples[0])
    scheduler.plan()
    step = written(scheduler.plan(), scheduler.sizes)
    assert step.tokens[:19].tolist() == [~draw for draw in range(19)]
    assert step.groups.tolist() == [[0, 16], [16, 3]] + [[0, 0]] * 14
    assert step.shared_pages.tolist() == [2] * 19 + [0] * 13
