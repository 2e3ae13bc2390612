"""What the blocks of a layer work with: the pass, the layer's weights, and their gradients."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fastrl.models import lora
from fastrl.models.kept import Recall
from fastrl.models.routing import Routing
from fastrl.models.spec import Attention, DecoderSpec, DeltaNet, Rotation
from fastrl.models.trunk import Trunk, whole_forest, with_zeros
from fastrl.models.working import LayerSource, LayerWeights, WorkingWeights, wide
from fastrl.ops import backends
from fastrl.ops.delta_net import Paths
from fastrl.ops.products import product
from fastrl.ops.tree_attention import TreeAttention
from fastrl.types import PackedBatch

Kept = dict[str, Tensor]  # what the backward pass needs, by name


class Pass:
    """What the layers of one pass have in common. Each part is made when a block first asks for it."""

    def __init__(
        self,
        spec: DecoderSpec,
        batch: PackedBatch,
        dtype: torch.dtype,
        working: WorkingWeights | None,
        into_grad: bool,
        routing: Routing,
        recall: Recall | None = None,
        trunk: Trunk | None = None,
    ) -> None:
        self.spec, self.batch, self.working, self.into_grad = spec, batch, working, into_grad
        self.dtype, self.routing = dtype, routing  # the dtype is that of the products
        self.recall = recall  # what the engine has computed already
        self.trunk, (self.positions, self.subtree_end) = trunk, whole_forest(batch)
        self._like = batch.tokens.new_empty(0, dtype=dtype)
        mixers = [layer.mixer for layer in spec.layers]
        self._heads = next(
            ((m.heads, m.kv_heads, m.head_size) for m in mixers if isinstance(m, Attention)), None
        )
        self._rotations: dict[Rotation | None, Tensor] = {}
        self._paths: dict[int, Paths] = {}
        self.kernels = backends.kernels(backends.choose("layer", None, self._like, heads=self._heads))

    @cached_property
    def attention(self) -> TreeAttention:
        backend = backends.choose("tree_attention", None, self._like, heads=self._heads)
        return TreeAttention(self.positions, self.subtree_end, backend)

    @cached_property
    def expert_kernels(self) -> Any:
        return backends.kernels(backends.choose("experts", None, self._like))

    def delta_kernels(self, block: DeltaNet) -> Any:
        heads = (block.value_heads, block.key_heads, block.key_size)
        return backends.kernels(backends.choose("delta_net", None, self._like, heads=heads))

    def rotation(self, rotation: Rotation | None) -> Tensor:
        if rotation not in self._rotations:
            self._rotations[rotation] = (rotation or Rotation((0.0,))).table(self.positions)
        return self._rotations[rotation]

    def paths(self, width: int) -> Paths:
        if width not in self._paths:
            self._paths[width] = Paths.of(self.subtree_end, width)
        return self._paths[width]


class Work:
    """One layer's share of a pass. `grads` collects its parameters' gradients, by their names."""

    def __init__(self, source: LayerSource, run: Pass, kept: Kept) -> None:
        self.source, self.run, self.kept = source, run, kept
        self.kernels, self.spec, self.wide = run.kernels, run.spec, wide(run.dtype)
        self.weights: LayerWeights = (
            run.working.layers[source.index] if run.working else source.weights(run.dtype)
        )
        self.grads: dict[str, Tensor] = {}
        self.waiting: list[Callable[[Tensor], None]] = []  # for their input, to learn from it

    def project(self, role: str, x: Tensor) -> Tensor:
        if self.run.recall is None or role not in self.run.recall.kept.layers[self.source.index]:
            return self._multiply(role, x)
        y = self.run.recall.product(self.source.index, role, x, partial(self._multiply, role))
        self.kept.pop(f"{role}_low", None)  # it has only some of the tokens
        return y

    def into_mixer(self, normed: Tensor) -> Tensor:
        """Returns `qkv`. A mixer also sees a prompt that the batch leaves out, and the products do not."""
        qkv, trunk = self.project("qkv", normed), self.run.trunk
        return (
            trunk.forward(self.run.batch, self.source.index, self.source.layer.mixer, qkv) if trunk else qkv
        )

    def into_mixer_backward(self, grad: Tensor) -> Tensor:
        if trunk := self.run.trunk:
            grad = trunk.backward(self.run.batch, self.source.index, self.source.layer.mixer, grad)
        return self.project_backward("qkv", grad)

    def out_of_mixer(self, result: Tensor) -> Tensor:
        return self.project("output", self.own(result))

    def out_of_mixer_backward(self, grad: Tensor) -> Tensor:
        return with_zeros(self.run.batch, self.project_backward("output", grad))

    def own(self, result: Tensor) -> Tensor:
        """Returns a mixer's result as a matrix, for the batch's own tokens."""
        return result[self.run.batch.left_out :].flatten(1)

    def _multiply(self, role: str, x: Tensor) -> Tensor:
        matrices = getattr(self.weights, role)
        if matrices.a is None or not self.source.scales:
            y = product(x, matrices.weight.T)
        else:  # The small term first: added to a product that is already rounded, it would be rounded away.
            self.kept[f"{role}_low"] = low = product(x, matrices.a.T)
            y = product(x, matrices.weight.T, total=product(low, matrices.b.T))
        return y if matrices.bias is None else y.add_(matrices.bias)

    def project_backward(self, role: str, grad: Tensor, total: Tensor | None = None) -> Tensor:
        """The gradient of the input, added to `total`. Weights that are trained then wait for that input."""
        matrices, grad_low = getattr(self.weights, role), None
        grad_x = product(grad, matrices.weight, total=total)
        if matrices.a is not None and self.source.scales:
            grad_low = product(grad, matrices.b)
            product(grad_low, matrices.a, total=grad_x)
        blocks = self.source.blocks(role)
        for path, rows, _ in blocks:
            if self.trained(name := f"{path}.bias"):
                self.grads[name] = grad[:, rows].sum(0, dtype=self.wide)
        if any(ranks or self.trained(f"{path}.weight") for path, _, ranks in blocks):
            self.waiting.append(partial(self._weight_gradients, role, grad, grad_low))
        return grad_x

    def learn_from(self, x: Tensor) -> None:
        """Gives all the weights that wait their input."""
        while self.waiting:
            self.waiting.pop()(x)

    def trained(self, name: str | None) -> bool:
        return name in self.source.parameters and self.source.parameters[name].requires_grad

    def gradient_of(self, role: str) -> Tensor | None:
        """A place for the gradient of the tensor with this role, if that is trained."""
        if not self.trained(name := self.source.layer.tensors[role]):
            return None
        self.grads[name] = getattr(self.weights, role).new_empty(self.source.parameters[name].shape)
        return self.grads[name]

    def _weight_gradients(self, role: str, grad: Tensor, grad_low: Tensor | None, x: Tensor) -> None:
        if grad_low is not None:
            low = self.kept.get(f"{role}_low")
            low = product(x, getattr(self.weights, role).a.T) if low is None else low
            of_a, of_b = product(grad_low.T, x, self.wide), product(grad.T, low, self.wide)
        for path, rows, ranks in self.source.blocks(role):
            if self.trained(name := f"{path}.weight"):
                parameter = self.source.parameters[name]
                if self.run.into_grad:
                    parameter.grad = product(grad[:, rows].T, x, parameter.dtype, parameter.grad)
                else:
                    self.grads[name] = product(grad[:, rows].T, x, parameter.dtype)
            if ranks:
                a, b = lora.parts_of(name)
                self.grads[a], self.grads[b] = of_a[ranks], of_b[rows, ranks] * self.source.scales[name]
