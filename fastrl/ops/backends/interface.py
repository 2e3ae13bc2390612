"""What a backend provides. `fastrl.reference` defines the results.

Callers check every argument and allocate every output; a kernel fills its outputs completely. Tensors are
contiguous float32 unless said otherwise, and any size but the vocabulary may be 0. "Flags" are contiguous
bool, float32 or int64, where nonzero is true.
"""

from typing import Protocol

from torch import Tensor


class Kernels(Protocol):
    def obstacle(self, device: str) -> str | None:
        """Why these kernels cannot run on tensors of this device type; None if they can."""

    def logprobs_forward(
        self,
        logits: Tensor,
        tokens: Tensor,
        logp: Tensor,
        entropy: Tensor,
        stats: Tensor,
        scale: float,
        softcap: float,
        with_entropy: bool,
    ) -> None:
        """logits [A, B, V] are float32, bfloat16 or float16 with any strides; the rest hold A * B rows.

        With x the logit, or softcap / scale * tanh(logit * scale / softcap) if softcap is not 0, a row's two
        `stats` are max(x) and log(sum(exp((x - max) * scale))). `entropy` is 0 unless `with_entropy`.
        Token -100 gives zeros. Any other token (int64) outside [0, V) gives a NaN `logp` and nothing else.
        """

    def logprobs_backward(
        self,
        logits: Tensor,
        tokens: Tensor,
        entropy: Tensor,
        stats: Tensor,
        grad_logp: Tensor,
        grad_entropy: Tensor | None,
        grad: Tensor,
        scale: float,
        softcap: float,
    ) -> None:
        """`grad` has the dtype and size of `logits` and is contiguous; it may be `logits` itself.

        A row whose token is -100, or whose upstream gradients are 0, gets zeros whatever its logits hold.
        The gradient of a row whose `logp` is NaN is otherwise unspecified.
        """

    def linear_logprobs_forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        logp: Tensor,
        entropy: Tensor,
        stats: Tensor,
        scale: float,
        softcap: float,
        with_entropy: bool,
    ) -> None:
        """hidden [N, H], weight [V, H] and bias [V] each have any strides and any of the three dtypes."""

    def linear_logprobs_backward(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        entropy: Tensor,
        stats: Tensor,
        grad_logp: Tensor,
        grad_entropy: Tensor | None,
        grad_hidden: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        scale: float,
        softcap: float,
    ) -> None:
        """The rows that `logprobs_backward` zeroes add nothing here, whatever their hidden states hold."""

    def gae(
        self,
        rewards: Tensor,
        values: Tensor | None,
        mask: Tensor | None,
        dones: Tensor | None,
        bootstrap: Tensor | None,
        advantages: Tensor,
        returns: Tensor,
        gamma: float,
        lam: float,
    ) -> None:
        """`mask` and `dones` are flags."""

    def policy_loss(
        self,
        logp: Tensor,
        old_logp: Tensor,
        advantages: Tensor,
        ref_logp: Tensor | None,
        weights: Tensor | None,
        mask: Tensor | None,
        loss: Tensor,
        counts: Tensor,
        grad: Tensor,
        clip_low: float,
        clip_high: float,
        dual_clip: float,
        kl_coef: float,
        kl_estimator: int,
        sequence_ratio: bool,
    ) -> None:
        """`advantages` and `weights` are [B, T] or [B, 1]; grad[b] is d loss[b] / d logp[b]."""

    def value_loss(
        self,
        values: Tensor,
        old_values: Tensor,
        returns: Tensor,
        mask: Tensor | None,
        loss: Tensor,
        counts: Tensor,
        grad: Tensor,
        clip: float,
    ) -> None: ...

    def sample(
        self, logits: Tensor, settings: Tensor, seeds: Tensor, counters: Tensor, tokens: Tensor, logp: Tensor
    ) -> None:
        """logits [B, V] have any strides and float dtype; seeds, counters and tokens are int64."""


class PagedKernels(Protocol):
    """The GPU engine's attention. `fastrl.reference.paged` defines the arguments and the results.

    Activations and cache share one of the three dtypes, indices are int32, and the head size is even and at
    most 256. Launch shapes depend on tensor shapes alone, so a captured graph can replay any contents.
    """

    def append_kv(
        self,
        qkv: Tensor,
        rotation: Tensor,
        positions: Tensor,
        slots: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        keys: Tensor,
        values: Tensor,
        q: Tensor,
        eps: float,
    ) -> None: ...

    def paged_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        page_table: Tensor,
        sequences: Tensor,
        positions: Tensor,
        shared_pages: Tensor,
        groups: Tensor,
        out: Tensor,
        window: int,
    ) -> None: ...
