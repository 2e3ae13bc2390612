"""A real Learner at real sizes on the meta device, with every live byte counted.

Kernels allocate nothing themselves, so they do nothing here, but for the output layer's tiles of logits.
"""

import contextlib
import functools
import weakref
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from fastrl import Learner
from fastrl.learner import policy
from fastrl.learner.losses import supervised_loss
from fastrl.ops import backends
from fastrl.ops.backends import cuda_linear
from fastrl.types import Trajectory, Turn

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_SHAPES = {
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8), 151936, True),
    "Qwen2.5-3B": ("qwen2", (36, 2048, 11008, 16, 2), 151936, True),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4), 152064, False),
    "Qwen3-30B-A3B, cut": ("qwen3_moe", (8, 2048, 6144, 32, 4), 151936, False),
    "Qwen3.5-4B, cut": ("qwen3_5_text", (8, 2560, 9216, 16, 4), 248320, True),
}


def config(name):
    kind, sizes, vocab, tied = _SHAPES[name]
    more = {
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "head_dim": 128,
        "max_position_embeddings": 32768,
    }
    return AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)), **more)


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class _Kernels:
    def __getattr__(self, name):
        def nothing(*_, **__):
            pass

        if name.startswith("linear_logprobs_"):
            return functools.partial(getattr(cuda_linear, name.removeprefix("linear_logprobs_")), nothing)
        return nothing


def peak(name, tokens, **options):
    """Returns the most bytes that a micro-batch of a later step holds, and the bytes before it starts."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config(name), dtype=torch.float32)
    batch = [Trajectory([1 + i] * 513, [Turn(1, 513, None)], [0.0] * 512, i) for i in range(tokens // 512)]
    if tokens < 512 + 8 * 256:  # and a group of the tests' workload, whose micro-batches share its prompt
        batch += [
            Trajectory([0] * 512 + [i] * 256, [Turn(512, 768, None)], [0.0] * 256, -1) for i in range(8)
        ]

    def loss(out):
        return supervised_loss(out) + (out.reference_logp.sum() if options.get("reference") else 0)

    with (
        patch.object(backends, "choose", lambda *_, **__: "cuda"),
        patch.object(backends, "kernels", lambda _: _Kernels()),
        patch.object(policy, "_fingerprint", lambda *_, **__: 0),
        patch.object(policy.Policy, "autocast", lambda _: contextlib.nullcontext()),
        patch("fastrl.models.blocks.work.Paths"),
        LiveBytes() as memory,
    ):
        options = {"reference": False, "micro_batch_tokens": tokens} | options
        learner = Learner(model, device="meta", dtype="bfloat16", memory=1 << 50, **options)
        for parameter in model.parameters():
            memory.count(parameter.untyped_storage())
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        learner._optimizer.allocate()
        before = memory.live
        learner.forward_backward(batch, loss)
    return memory.peak, before
