"""How a run uses the processes that torchrun starts."""

from fastrl.train.settings.base import Settings


class ParallelSettings(Settings):
    fsdp: bool = False
    """Under torchrun, shard weights, gradients and the optimiser's state over the ranks with FSDP2."""
