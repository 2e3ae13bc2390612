"""A decoder layer on packed tokens, for any device and dtype."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from fastrl.models.architecture import Architecture
from fastrl.ops._tree_attention import tree_attention
from fastrl.reference.layers import rms_norm, rope


class Tree(NamedTuple):
    """Where the packed tokens stand."""

    positions: Tensor
    subtree_end: Tensor
    rotation: Tensor


def portable_layer(x: Tensor, layer: Any, shape: Architecture, tree: Tree, window: int) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    normed = functional.rms_norm(x, x.shape[1:], layer.input_layernorm.weight, shape.eps)
    q, k, v = (
        project(normed).unflatten(1, (-1, shape.head_size))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        q, k = (
            rms_norm(q, attention.q_norm.weight, shape.eps),
            rms_norm(k, attention.k_norm.weight, shape.eps),
        )
    q, k = rope(q, tree.rotation), rope(k, tree.rotation)
    x = x + attention.o_proj(tree_attention(q, k, v, tree.positions, tree.subtree_end, window).flatten(1))
    return x + mlp(functional.rms_norm(x, x.shape[1:], layer.post_attention_layernorm.weight, shape.eps))
