"""The engine of a model that is trained with LoRA."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fastrl.engine import Engine
from fastrl.models.loading import Model
from fastrl.models.lora import Merged


class MergingEngine(Engine):
    """Holds merged weights, so an adapter costs generation nothing. Make it before the adapter is added."""

    def __init__(self, model: Model, *args: Any, **options: Any) -> None:
        super().__init__(model, *args, **options)
        self._model = model

    def update_weights(self, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """The model's own parameters stand in for those that are not given."""
        self._core.reset()
        self._core.load(Merged(self._model, dict(self._model.named_parameters()) | dict(named_tensors)))
        self.version += 1

    @contextlib.contextmanager
    def _training(self, model: Model) -> Iterator[Callable[[], list[Tensor]]]:
        """Lends nothing: an adapter's gradients are small."""
        changing = False

        def spare() -> list[Tensor]:
            nonlocal changing
            changing = True
            return []

        self.release()
        yield spare
        if changing:
            self.update_weights(model.named_parameters())
