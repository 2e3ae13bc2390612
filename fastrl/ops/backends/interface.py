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
        """The rows that `logprobs_backward` zeroes add nothing here, whatever their hidden states hold.

        GPU backends also take `accumulate=True`, which adds to `grad_weight` instead of filling it.
        """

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

    Triton also has the kernels of `fastrl.reference.decoding`, for delta nets and experts, on the same terms.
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
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None: ...

    def prefill_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        page_table: Tensor,
        sequences: Tensor,
        positions: Tensor,
        tiles: Tensor,
        out: Tensor,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Only Triton has this one."""


class LayerKernels(Protocol):
    """All of a training layer but its products and attention. `fastrl.reference.layers` defines the results.

    The residual stream, the norms' weights and their gradients are float32. What a product reads or writes
    has one of the three dtypes. A backward kernel also makes its forward result again, if it is given a
    place for it, and that place may be the upstream gradient's.
    """

    def add_norm_forward(
        self,
        x: Tensor,
        delta: Tensor | None,
        weight: Tensor,
        stream: Tensor | None,
        normed: Tensor,
        eps: float,
    ) -> None:
        """stream = x + delta, and normed = rms_norm(stream), all [T, H]. `stream` may be `x`."""

    def add_norm_backward(
        self,
        stream: Tensor,
        weight: Tensor,
        grad_normed: Tensor,
        grad_stream: Tensor,
        grad_x: Tensor,
        grad_delta: Tensor | None,
        normed: Tensor | None,
        grad_weight: Tensor | None,
        eps: float,
    ) -> None:
        """`grad_x` and `grad_delta` are one gradient in two dtypes. `grad_x` may be `grad_stream`."""

    def norm_rope_forward(
        self,
        qkv: Tensor,
        rotation: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        out: Tensor,
        heads: int,
        eps: float,
    ) -> None:
        """qkv is [T, heads + 2 * kv_heads, D], rotation [T, R <= D] and out [T, heads + kv_heads, D]."""

    def norm_rope_backward(
        self,
        qkv: Tensor,
        rotation: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        grad: Tensor,
        grad_norms: Tensor | None,
        heads: int,
        eps: float,
    ) -> None:
        """`grad` has the shape of `qkv`, and its q and k heads change in place. grad_norms is [2, D]."""

    def swiglu_forward(self, gate_up: Tensor, y: Tensor, *gating: float) -> None:
        """`gating` holds the fields of a `Gating`."""

    def swiglu_backward(
        self, gate_up: Tensor, grad_y: Tensor, grad: Tensor, y: Tensor | None, *gating: float
    ) -> None: ...

    def narrow(self, weight: Tensor, out: Tensor, table: Tensor, start: int, scale: float) -> None:
        """As `fastrl.reference.rounding.narrow`. If `out` is a matrix, there may be gaps between rows."""


class ExpertKernels(Protocol):
    """Grouped products for training. `fastrl.reference.experts` defines them, and what an order is.

    Orders and `starts` are int32. Rows are dense, with any stride between them; `weight` has any strides.
    """

    def grouped_product(
        self,
        x: Tensor,
        x_order: Tensor | None,
        weight: Tensor,
        starts: Tensor,
        y: Tensor,
        y_order: Tensor | None,
        accumulate: bool,
    ) -> None:
        """Each pair's x by its expert's weight[E, outputs, inputs]. It adds to tokens' rows, in float32."""

    def grouped_gradient(
        self,
        a: Tensor,
        a_order: Tensor | None,
        b: Tensor,
        b_order: Tensor | None,
        starts: Tensor,
        out: Tensor,
        accumulate: bool,
    ) -> None:
        """out[e] = a^T b over the pairs of expert e, in float32."""


class DeltaNetKernels(Protocol):
    """A gated delta net for training. `fastrl.reference.delta_net` defines the results.

    `fastrl.ops.delta_net.Paths` has the tree. Weights, `beta`, `decay` and their gradients are float32,
    and all else has one dtype. Matrices may have any stride between rows.
    """

    def tree_conv_forward(self, x: Tensor, weight: Tensor, ancestors: Tensor, y: Tensor) -> None: ...

    def tree_conv_backward(
        self,
        x: Tensor,
        weight: Tensor,
        ancestors: Tensor,
        forks: Tensor,
        grad_y: Tensor,
        grad_x: Tensor,
        grad_weight: Tensor | None,
    ) -> None:
        """It overwrites `grad_y`."""

    def delta_rule_forward(
        self,
        mixed: Tensor,
        beta: Tensor,
        decay: Tensor,
        chunks: Tensor,
        roots: Tensor,
        out: Tensor,
        key_heads: int,
    ) -> None: ...

    def delta_rule_backward(
        self,
        mixed: Tensor,
        beta: Tensor,
        decay: Tensor,
        chunks: Tensor,
        roots: Tensor,
        grad_out: Tensor,
        grad_mixed: Tensor,
        grad_beta: Tensor,
        grad_decay: Tensor,
        key_heads: int,
    ) -> None:
        """It computes the states again, so the forward pass keeps none."""

    def gated_norm_forward(self, x: Tensor, gate: Tensor, weight: Tensor, y: Tensor, eps: float) -> None:
        """x and y are [T, heads, D], and gate is [T, heads * D]."""

    def gated_norm_backward(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        grad_y: Tensor,
        grad_x: Tensor,
        grad_gate: Tensor,
        y: Tensor | None,
        grad_weight: Tensor | None,
        eps: float,
    ) -> None:
        """It also makes `y` again, which may be `grad_y`."""
