"""The weights that the engine and the passes both read, and the activations that the engine keeps."""

import torch

from fastrl.learner.changes import Changes
from fastrl.models import lora
from fastrl.models.kept import KeptActivations
from fastrl.models.loading import Model
from fastrl.models.working import WorkingWeights


class Shared:
    """They are those of the latest rollout. Once the weights change, passes go without until the next."""

    def __init__(self, view: Model, dtype: torch.dtype, kept_bytes: int) -> None:
        self.working = WorkingWeights(view, dtype)
        self.kept = KeptActivations(self.working.spec, dtype, kept_bytes) if kept_bytes else None
        self._parts = _parts(view)
        self._base = {name: part for name, part in self._parts.items() if not name.endswith(lora.PARTS)}
        self._changes = Changes(view.parameters())

    def is_of(self, view: Model) -> bool:
        """Tells whether the view has the same parameters and the same adapter."""
        return _parts(view) == self._parts

    def refresh(self) -> None:
        self.working.refresh()
        self._changes.accept()

    def lend(self, view: Model) -> KeptActivations | None:
        """Lets a view of the policy, or of its base, read the weights. Returns what is kept for that view."""
        parts = _parts(view)
        if parts not in (self._parts, self._base) or self._changes.found(thoroughly=True):
            return None
        self.working.attach(view)
        return self.kept if parts == self._parts else None


def _parts(view: Model) -> dict[str, object]:
    """Returns what identifies each parameter, which for an adapter includes its scale."""
    scales = {part: m.scale for name, m in lora.matrices(view).items() for part in lora.parts_of(name)}
    return {name: (id(p), p.device, p.dtype, scales.get(name)) for name, p in view.named_parameters()}
