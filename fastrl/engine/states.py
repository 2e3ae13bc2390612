"""The states of recurrent layers: a slot for each running sample, and snapshots in the slots that are left.

A state cannot be rewound, so a prompt resumes only where a snapshot was taken. A sample leaves one where it
ends, and takes one on its way through its prompt.
"""

from fastrl.engine.pages import Key, Pages, length_of
from fastrl.engine.plan import Plan
from fastrl.engine.requests import Sample
from fastrl.reference.paged import PAGE_SIZE

# The end of a prompt opens the reply, as with "<think>", and templates change it in later turns.
_OPENING_TOKENS = 8
_LEAST_SHARED_TOKENS = 64  # a shorter stretch that two prompts have in common is not worth a snapshot


class States:
    """A snapshot is known by the key of the page before it. No more samples run than there are slots."""

    def __init__(self, slots: int) -> None:
        self.slots = Pages(slots)
        self.unwritten: dict[Key, int] = {}  # the snapshots of the step that was planned last

    def begin_step(self) -> None:
        for key, slot in self.unwritten.items():
            self.slots.publish(slot, key)
            self.slots.release([slot])
        self.unwritten.clear()

    def can_resume(self, keys: list[Key]) -> bool:
        return keys[-1] in self.slots

    def admits(self, missed: list[Key]) -> bool:
        """A prompt waits for a snapshot that this very step takes."""
        return self.slots.available > 0 and not any(key in self.unwritten for key in missed)

    def resume(self, sample: Sample, keys: list[Key], missed: list[Key], plan: Plan) -> None:
        """With no keys it starts at position 0, where kernels do not read the slot."""
        if keys:
            (sample.state,) = self.slots.adopt(keys[-1:])
            self.make_writable(sample, plan)
        else:
            sample.state = self.slots.take(sample.evict_early)
        shared = length_of(keys + missed)
        if shared - sample.computed < _LEAST_SHARED_TOKENS:
            shared = sample.prompt_length - _OPENING_TOKENS
        sample.snapshot = shared - shared % PAGE_SIZE

    def make_writable(self, sample: Sample, plan: Plan) -> None:
        """Copies a state that is shared or is a snapshot. With no slot to copy to, the snapshot is lost."""
        slots, old = self.slots, sample.state
        if slots.holders[old] == 1 and not (slots.knows(old) and slots.available):
            slots.forget(old)
            return
        sample.state = slots.take(sample.evict_early)
        plan.state_copies.append((old, sample.state))
        slots.release([old])

    def plan_snapshot(self, sample: Sample, start: int, plan: Plan) -> None:
        if start < sample.snapshot <= sample.computed and self.slots.available:
            key = sample.keys[sample.snapshot // PAGE_SIZE - 1]
            if key not in self.slots and key not in self.unwritten:
                self.unwritten[key] = self.slots.take(sample.evict_early)
                plan.snapshots[sample] = (sample.snapshot - start, self.unwritten[key])

    def fork(self, sample: Sample, fork: Sample) -> None:
        self.slots.share([sample.state])
        fork.state = sample.state
