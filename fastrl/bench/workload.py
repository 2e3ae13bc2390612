"""The work of a model-scale case. Only the standard library: peers' own interpreters import this."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    folder: str
    device: str
    threads: int
    vocab: int
    prompts: int
    samples: int  # of each prompt
    prompt_tokens: int
    new_tokens: int

    @property
    def sequences(self) -> int:
        return self.prompts * self.samples

    def prompt_ids(self, turn: int, length: int | None = None) -> list[list[int]]:
        """New prompts for each turn: in RL the weights change, so no cache outlives a batch."""
        draw, usable = random.Random(turn), range(3, self.vocab)
        firsts = draw.sample(usable, self.prompts)
        return [[first, *draw.choices(usable, k=(length or self.prompt_tokens) - 1)] for first in firsts]

    def check(self, completions: list[list[int]]) -> None:
        """Raises unless this is all the work that was asked for."""
        lengths = sorted({len(completion) for completion in completions})
        if (len(completions), lengths) != (self.sequences, [self.new_tokens]):
            raise RuntimeError(
                f"got {len(completions)} completions of {lengths} tokens, "
                f"not {self.sequences} of {self.new_tokens}"
            )
        if len(set(map(tuple, completions))) <= self.prompts < self.sequences:
            raise RuntimeError("the samples of each prompt are all alike")
