"""Continuous batching over a paged cache: decides what each step computes. Integers only, on every device."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

from fastrl.engine.cache import Sizes
from fastrl.engine.pages import Pages, length_of, pages_for
from fastrl.engine.plan import Plan
from fastrl.engine.requests import Sample
from fastrl.engine.states import States
from fastrl.engine.windows import Windows
from fastrl.reference.paged import PAGE_SIZE


class Scheduler:
    """It can plan one step ahead: the draws of the step before need not have reached their samples yet."""

    def __init__(self, sizes: Sizes, max_batch: int, max_rows: int) -> None:
        self.sizes, self._max_batch = sizes, max_batch
        self.max_rows = max(max_rows, self.max_batch)
        self.waiting: OrderedDict[Sample, None] = OrderedDict()
        # Oldest first, and samples of one prompt side by side. Only the last can be in mid-prompt.
        self.running: dict[Sample, None] = {}
        self.preemptions = 0
        self.reset()

    @property
    def max_batch(self) -> int:
        return min(self._max_batch, self.sizes.states or self._max_batch)

    def add(self, sample: Sample) -> None:
        self.waiting[sample] = None

    def remove(self, samples: Iterable[Sample]) -> None:
        """Takes out finished or cancelled samples."""
        for sample in samples:
            self.waiting.pop(sample, None)
            if sample in self.running:
                del self.running[sample]
                self._publish(sample)
                self._publish_end(sample)
                self._release(sample)

    def reset(self) -> None:
        """Forgets all that is cached. Running samples keep their tokens and will be computed again."""
        self.waiting = OrderedDict.fromkeys([*self.running, *self.waiting])
        sizes = self.sizes
        self.running, self.pages = {}, Pages(sizes.pages)
        self.windows = Windows(sizes.window_pages, sizes.window) if sizes.window_pages else None
        self.states = States(sizes.states) if sizes.states else None

    def resize(self, sizes: Sizes) -> None:
        """Resets for a cache of other sizes. A group that could no longer be admitted whole is split."""
        self.sizes = sizes
        self.reset()
        for sample in [sample for sample in self.waiting if len(sample.forks) >= self.max_batch]:
            self.waiting |= dict.fromkeys(sample.forks)
            sample.forks = []

    def plan(self) -> Plan:
        """The next step. The bookkeeping assumes that it is then run: `reset` if it is not."""
        plan, running, preemptions = Plan(), self.running, self.preemptions
        tokens, positions, decoding = plan.tokens, plan.positions, plan.decoding
        if self.states:
            self.states.begin_step()
        for sample in list(running):  # the hot loop of the host: it makes no call in the usual case
            position, known = sample.computed, sample.tokens
            if position + 1 >= sample.limit:  # its last draw is under way
                continue
            if sample not in running or (
                (sample.forked or not position % PAGE_SIZE) and not self._make_writable(sample, plan)
            ):
                break
            if position + 1 < len(known) or sample.forks:
                self._advance(sample, plan)
                continue
            tokens.append(known[position] if position < len(known) else ~sample.draw)
            positions.append(position)
            sample.computed, sample.draw = position + 1, len(decoding)
            decoding.append(sample)
        while self.waiting and self.preemptions == preemptions:
            if not self._admit(sample := next(iter(self.waiting)), plan):
                break
            self._advance(sample, plan)
        return plan

    def _make_writable(self, sample: Sample, plan: Plan) -> bool:
        """Gives the sample's next token a page of its own to go in, if need be by preempting newer ones."""
        self._publish(sample)
        index, sample.forked = sample.computed // PAGE_SIZE, False
        while not (
            self.pages.make_writable(sample.pages, index, plan.copies, sample.evict_early)
            and (not self.windows or self.windows.make_writable(sample, plan))
        ):
            if self._preempt_newest() is sample:
                return False
        if self.states:
            self.states.make_writable(sample, plan)
        return True

    def _release(self, sample: Sample) -> None:
        self.pages.release(sample.pages)
        if self.windows:
            self.windows.release(sample)
        if self.states:
            self.states.slots.release([sample.state])

    def _preempt_newest(self) -> Sample:
        sample, _ = self.running.popitem()
        self._publish(sample)
        self._release(sample)
        self.waiting[sample] = None
        self.waiting.move_to_end(sample, last=False)
        self.preemptions += 1
        return sample

    def _admit(self, sample: Sample, plan: Plan) -> bool:
        newcomers, draws = 1 + len(sample.forks), len(plan.decoding) + len(plan.span_draws)
        batch = max(len(self.running), draws) + newcomers
        if batch > self.max_batch or plan.rows >= self.max_rows:
            return False
        pages, windows, states = self.pages, self.windows, self.states
        found = pages.find(sample.tokens[: sample.length])
        keys = found[:]
        while keys and not all(part.can_resume(keys) for part in (windows, states) if part):
            keys.pop()
        missed = found[len(keys) :]
        fresh = pages_for(min(len(sample.tokens), sample.limit - 1)) - len(keys)
        idle = sum(pages[key] not in pages.holders for key in keys)
        # With no page to spare for each sample, the newcomer would only be preempted again.
        if self.running and (
            pages.available < fresh + idle + batch
            or (windows and not windows.admits(keys, fresh, batch))
            or (states and not states.admits(missed))
        ):
            return False
        sample.computed = length_of(keys)
        sample.keys = keys[: sample.computed // PAGE_SIZE]
        sample.prefix = pages.name(sample.keys[-1]) if sample.keys else 0
        sample.pages = array("i", pages.adopt(keys) + [pages.take(sample.evict_early) for _ in range(fresh)])
        if windows:
            windows.resume(sample, keys)
        if states:
            states.resume(sample, keys, missed, plan)
        self.running[sample] = self.waiting.pop(sample)
        return True

    def _advance(self, sample: Sample, plan: Plan) -> None:
        """Plans as many of the sample's known tokens as fit. A given continuation draws from each of its."""
        start, draws = sample.computed, len(plan.decoding) + len(plan.span_draws)
        first_drawn, row = max(start, sample.length - 1), plan.rows - start
        end = min(
            len(sample.tokens),
            sample.limit - 1,
            self.max_rows - row,
            first_drawn + self.max_batch - draws,
        )
        if self.windows:
            end = self.windows.extend(sample, end, spare=len(self.running))
        sample.computed = end
        plan.tokens += sample.tokens[start:end]
        plan.positions += range(start, end)
        plan.spans.append((sample, end - start))
        self._publish(sample)  # later samples of this step may read these: a layer writes before it attends
        if self.states:
            self.states.plan_snapshot(sample, start, plan)
        if end <= first_drawn:
            return
        for fork in sample.forks:
            self.pages.share(sample.pages)
            fork.pages, fork.computed = sample.pages[:], end
            fork.keys, fork.prefix = sample.keys[:], sample.prefix
            for part in (self.windows, self.states):
                if part:
                    part.fork(sample, fork)
            self.running[fork] = None
        for member in (sample, *sample.forks):
            member.forked, member.draw = bool(sample.forks), len(plan.decoding) + len(plan.span_draws)
            plan.span_draws += [(member, row + position) for position in range(first_drawn, end)]
        sample.forks = []

    def _publish(self, sample: Sample) -> None:
        for index in range(len(sample.keys), sample.computed // PAGE_SIZE):
            key = (sample.prefix, tuple(sample.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]))
            self.pages.publish(sample.pages[index], key)
            if self.windows:
                self.windows.pages.publish(sample.window_pages[index], key)
            sample.keys.append(key)
            sample.prefix = self.pages.name(key)

    def _publish_end(self, sample: Sample) -> None:
        """Leaves a part-filled page and the state for the next turn of the conversation to go on from."""
        index, filled = divmod(sample.computed, PAGE_SIZE)
        if not filled:
            key = sample.keys[-1]
        elif self.pages.holders[sample.pages[index]] == 1:
            key = (sample.prefix, tuple(sample.tokens[index * PAGE_SIZE : sample.computed]))
            self.pages.publish(sample.pages[index], key)
            if self.windows:
                self.windows.pages.publish(sample.window_pages[index], key)
        else:
            return
        if self.states:
            self.states.slots.publish(sample.state, key)
