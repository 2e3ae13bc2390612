"""How a cache's budget is divided: pages for attention, pages for sliding windows, and recurrent states."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fastrl.engine.pages import pages_for
from fastrl.engine.windows import pages_per_window
from fastrl.models.spec import Attention, DecoderSpec, DeltaNet
from fastrl.reference.paged import PAGE_SIZE

POOLS = PAGES, WINDOW_PAGES, STATES = range(3)
_SPARE = 4  # times what a full batch holds. More states or window pages would only wait to be found again


class Sizes(NamedTuple):
    pages: int
    window_pages: int = 0
    states: int = 0
    window: int = 0  # the widest

    @property
    def capacity(self) -> int:
        """The most tokens that a sample can have. The last one drawn needs no slot."""
        window_binds = self.window and self.window_pages < pages_per_window(self.window)
        return (self.window_pages if window_binds else self.pages) * PAGE_SIZE + 1


class Layout:
    """`page_bytes` and `state_bytes` say what one layer takes. The layers of a pool all take the same."""

    def __init__(
        self,
        spec: DecoderSpec,
        page_bytes: Callable[[Attention], int],
        state_bytes: Callable[[DeltaNet], int],
    ) -> None:
        self.context, self.window = spec.context, 0
        self.places: list[tuple[int, int]] = []  # each layer's pool, and its place among that pool's layers
        self.layers, self.bytes = [0] * len(POOLS), [0] * len(POOLS)  # of one page or state in each pool
        for mixer in (layer.mixer for layer in spec.layers):
            if isinstance(mixer, DeltaNet):
                pool, size = STATES, state_bytes(mixer)
            elif 0 < mixer.window < spec.context:
                pool, size, self.window = WINDOW_PAGES, page_bytes(mixer), max(self.window, mixer.window)
            else:
                pool, size = PAGES, page_bytes(mixer)
            self.places.append((pool, self.layers[pool]))
            self.layers[pool] += 1
            self.bytes[pool] += size

    @property
    def page_bytes(self) -> int:
        """What PAGE_SIZE tokens take in all layers."""
        return self.bytes[PAGES] + self.bytes[WINDOW_PAGES]

    def sizes(self, budget: int, max_batch: int) -> Sizes:
        """States take at most half. So do window pages, unless no other layer has pages."""
        page, window_page, state = self.bytes
        if budget < sum(self.bytes):
            what = (
                "one page and one recurrent state of this model take"
                if state
                else "one page of this model takes"
            )
            raise ValueError(f"cache_bytes is {budget}, but {what} {sum(self.bytes)}")
        states = window_pages = 0
        pages = max_batch * pages_for(self.context)
        if state:
            room = min(budget // 2, budget - self.page_bytes)
            states = max(1, min(room // state, _SPARE * max_batch))
            budget -= states * state
        if window_page:
            per_window, most = pages_per_window(self.window), min(pages, budget // self.page_bytes)
            wanted = max(per_window, min(budget // 2 // window_page, _SPARE * max_batch * per_window))
            window_pages = min(most, wanted) if page else most
            budget -= window_pages * window_page
            if not page:  # then these pages take no memory, and only name prefixes
                pages = min(pages, window_pages * math.ceil(pages_for(self.context) / per_window))
        return Sizes(min(pages, budget // page) if page else pages, window_pages, states, self.window)

    def holding(self, prompts: int, samples: int, prompt_tokens: int, max_tokens: int) -> Sizes:
        """Returns what these samples hold if all run at once to their ends."""
        # Each has a copy of its prompt's last page, and the scheduler keeps one more in reserve for it.
        pages = prompts * pages_for(prompt_tokens) + samples * (pages_for(max_tokens) + 2)
        window_pages = min(pages, (prompts + samples) * (pages_per_window(self.window) + 2))
        return Sizes(pages, window_pages, prompts + samples, self.window)

    def budget(self, sizes: Sizes) -> int:
        """Returns a budget that is divided into no less than these sizes."""
        parts = [sizes[pool] * self.bytes[pool] for pool in POOLS if self.bytes[pool]]
        return max(parts) << (len(parts) - 1)

    def total_bytes(self, sizes: Sizes) -> int:
        return sum(sizes[pool] * self.bytes[pool] for pool in POOLS)

    def split(self, cache: Tensor, sizes: Sizes) -> tuple[Tensor, ...]:
        """Each pool's part of a flat tensor."""
        return cache.split([sizes[pool] * self.bytes[pool] // cache.itemsize for pool in POOLS])
