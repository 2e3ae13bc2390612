"""Several processes that train one model, as torchrun starts them."""

from fastrl.parallel.ranks import Ranks, process_count

__all__ = ["Ranks", "process_count"]
