"""Which experts each token of a pass goes to.

Rounding can tip a close choice one way in the sampler and the other in the learner, which then trains another
function than the one that was sampled. Replaying the sampler's choice prevents that. The chosen experts'
weights are still computed anew, so the router learns.
"""

import torch
from torch import Tensor

from fastrl.models.spec import DecoderSpec, Experts


class Routing:
    """`sampled` is [tokens, layers with experts, top_k], and -1 for a token whose routing is not known.

    Without `replay` it is only compared, and may be another model's.
    """

    def __init__(self, spec: DecoderSpec, sampled: Tensor | None, replay: bool) -> None:
        blocks = {i: layer.feed_forward for i, layer in enumerate(spec.layers)}
        routed = {i: block for i, block in blocks.items() if isinstance(block, Experts)}
        if sampled is not None and routed:
            block = next(iter(routed.values()))
            if sampled.shape[1:] != (len(routed), block.top_k) or sampled.max() >= block.count:
                if replay:
                    raise ValueError(
                        f"the episodes' routing is another model's: this one has {len(routed)} layers that "
                        f"each choose {block.top_k} of {block.count} experts. Pass replay_routing=False"
                    )
                sampled = None
        self._columns = {index: column for column, index in enumerate(routed)}
        self._sampled, self._replay = sampled, replay
        self._differs: dict[int, Tensor] = {}

    def choose(self, index: int, logits: Tensor, top_k: int, kept: Tensor | None = None) -> Tensor:
        """`kept` are the choices that were made from these very logits before they were rounded, or -1."""
        own = logits.topk(top_k).indices
        own = own if kept is None else torch.where(kept >= 0, kept, own)
        if self._sampled is None:
            return own
        sampled = self._sampled[:, self._columns[index]].long()
        known = (sampled >= 0).all(1, keepdim=True)
        self._differs[index] = known & (own.sort().values != sampled.sort().values).any(1, keepdim=True)
        return torch.where(known, sampled, own) if self._replay else own

    def mismatch(self) -> Tensor | None:
        """How many of the sampler's choices differ from this pass's, of how many: one a token and layer."""
        if self._sampled is None or not self._differs:
            return None
        return torch.stack([torch.cat([*self._differs.values()]).sum(), (self._sampled >= 0).all(2).sum()])
