"""Continuous batching over a paged cache: decides what each step computes. Integers only, on every device."""

from collections import deque
from dataclasses import dataclass, field

from fastrl.engine.pages import Pages
from fastrl.engine.requests import Sample
from fastrl.reference.paged import PAGE_SIZE


@dataclass
class Plan:
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages, (from, to), before anything else
    spans: list[tuple[Sample, int, int]] = field(default_factory=list)  # tokens[start:end] to compute
    draws: list[tuple[Sample, int]] = field(default_factory=list)  # from this row of the step
    rows: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Scheduler:
    def __init__(self, pages: int, max_batch: int, max_rows: int) -> None:
        self.pages = Pages(pages)
        self.max_batch, self.max_rows = max_batch, max(max_rows, max_batch)
        self.waiting: deque[Sample] = deque()
        self.running: list[Sample] = []  # oldest first, and samples of one prompt side by side
        self.preemptions = 0

    def add(self, sample: Sample) -> None:
        self.waiting.append(sample)

    def remove(self, samples: set[Sample]) -> None:
        """Takes out finished or cancelled samples."""
        leaving = [sample for sample in self.running if sample in samples]
        for sample in leaving:
            self._publish_tail(sample)
            self.pages.release(sample.pages)
        self.running = [sample for sample in self.running if sample not in samples]
        if len(leaving) < len(samples):
            self.waiting = deque(sample for sample in self.waiting if sample not in samples)

    def _publish_tail(self, sample: Sample) -> None:
        """Leaves a part-filled page for the next turn of the conversation to go on in."""
        index, filled = divmod(sample.computed, PAGE_SIZE)
        if filled and self.pages.holders[sample.pages[index]] == 1:
            tokens = sample.tokens[index * PAGE_SIZE : sample.computed]
            self.pages.publish(sample.pages[index], sample.prefix, tokens)

    def reset(self) -> None:
        """Forgets all that is cached. Running samples keep their tokens and will be computed again."""
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        self.pages = Pages(self.pages.count)

    def plan(self) -> Plan:
        """The next step. The bookkeeping assumes that it is then run: `reset` if it is not."""
        plan, pending = Plan(), deque(self.running)
        self.running, preemptions = [], self.preemptions
        while pending:
            sample = pending.popleft()
            while not (fits := self._make_writable(sample, plan)) and pending:
                self._preempt(pending.pop())
            if fits:
                self._advance(sample, plan)
            else:
                self._preempt(sample)
        while self.waiting and self.preemptions == preemptions and self._admit(self.waiting[0], plan):
            self._advance(self.waiting.popleft(), plan)
        return plan

    def _make_writable(self, sample: Sample, plan: Plan) -> bool:
        """Gives the sample's next token a page of its own to go in, if one can be had."""
        index = sample.computed // PAGE_SIZE
        if index < len(sample.pages) and self.pages.holders[sample.pages[index]] == 1:
            return True
        if not self.pages.available:
            return False
        page = self.pages.take(sample.thrifty)
        if index < len(sample.pages):  # the prompt's last page, part full and still shared
            plan.copies.append((sample.pages[index], page))
            self.pages.release([sample.pages.pop()])
        sample.pages.append(page)
        return True

    def _preempt(self, sample: Sample) -> None:
        self.pages.release(sample.pages)
        self.waiting.appendleft(sample)
        self.preemptions += 1

    def _admit(self, sample: Sample, plan: Plan) -> bool:
        batch = len(self.running) + 1 + len(sample.forks)
        if batch > self.max_batch or plan.rows >= self.max_rows:
            return False
        known, computed, prefix = self.pages.find(sample.tokens)
        fresh = pages_for(len(sample.tokens)) - len(known)
        idle = sum(page not in self.pages.holders for page in known)
        # With no page to spare for each sample, the newcomer would only be preempted again.
        if self.running and self.pages.available < fresh + idle + batch:
            return False
        if computed % PAGE_SIZE:
            self.pages.forget(known[-1])
        sample.pages = self.pages.share(known) + [self.pages.take(sample.thrifty) for _ in range(fresh)]
        sample.computed, sample.prefix = computed, prefix
        return True

    def _advance(self, sample: Sample, plan: Plan) -> None:
        start = sample.computed
        sample.computed = end = min(len(sample.tokens), start + self.max_rows - plan.rows)
        plan.spans.append((sample, start, end))
        plan.rows += end - start
        # Later samples of this same step may read these pages: each layer writes before it attends.
        for index in range(start // PAGE_SIZE, end // PAGE_SIZE):
            tokens = sample.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            sample.prefix = self.pages.publish(sample.pages[index], sample.prefix, tokens)
        self.running.append(sample)
        if end < len(sample.tokens):
            return
        for fork in sample.forks:
            fork.pages, fork.computed, fork.prefix = self.pages.share(sample.pages), end, sample.prefix
        plan.draws += [(member, plan.rows - 1) for member in (sample, *sample.forks)]
        self.running += sample.forks
        sample.forks = []
