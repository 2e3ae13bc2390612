"""The pass as a GPU runs it, at real sizes, on tensors with no memory and kernels that do nothing."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from models.episodes import episode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from fastrl.models import lora
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.models.pass_memory import PassMemory
from fastrl.models.working import WorkingWeights
from fastrl.ops import backends

BF16 = torch.bfloat16
OPS = ("add_norm", "norm_rope", "swiglu", "tree_attention", "linear_logprobs")
KERNELS = ["narrow", *(f"{op}_{way}" for op in OPS for way in ("forward", "backward"))]
QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


class Meter(TorchDispatchMode):
    """Counts the bytes that every op and kernel is given or returns, and the most that were live at once."""

    def __init__(self):
        super().__init__()
        self.moved = self.live = self.peak = 0
        self.products = []

    def kernel(self, name):
        def kernel(*args, **_):
            if not name.startswith(("tree_attention", "linear_logprobs")):
                self.moved += sum(x.nbytes for x in args if torch.is_tensor(x))
            if name == "norm_rope_backward":  # it reads its gradient, and writes it too
                self.moved += args[4].nbytes

        return kernel

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given, made = (
            [x for x in tree_leaves(part) if torch.is_tensor(x)] for part in ((args, kwargs), result)
        )
        name = function.overloadpacket.__name__
        if "mm" in name:
            self.products.append({x.dtype for x in args if torch.is_tensor(x) and x is not result})
        elif not function.is_view and "empty" not in name:
            self.moved += sum(x.nbytes for x in given + made)
        for storage in {x.untyped_storage() for x in made} - {x.untyped_storage() for x in given}:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size):
        self.live -= size


@pytest.fixture
def measure(monkeypatch):
    def run(model, batch):
        meter = Meter()
        kernels = SimpleNamespace(**{name: meter.kernel(name) for name in KERNELS})
        monkeypatch.setattr(backends, "kernels", lambda name: kernels)
        WorkingWeights(model, BF16)
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        meter.moved = 0
        with meter:
            packed_logprobs(model, batch, into_grad=True)[0].sum().backward()
        return meter

    monkeypatch.setattr(backends, "choose", lambda *_, **__: "triton")
    return run


def build(dtype=torch.float32):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **QWEN3_1_7B), dtype=dtype)


def groups(count, prompt, answer):
    return [episode([g] * prompt, [i] * answer, group=g) for g in range(count) for i in range(10, 18)]


def test_a_micro_batch_moves_at_most_90_gb_outside_products_and_attention(measure):
    model, (batch,) = build(), pack(groups(4, 512, 193), 8192, "meta")
    meter, memory = measure(model, batch), PassMemory.of(model, BF16)
    assert len(batch.tokens) == 8192
    assert 40e9 < meter.moved <= 90e9
    assert meter.products == [{BF16}] * 28 * (4 + 4 + 7)
    assert meter.peak == pytest.approx(8192 * (28 * memory.kept + memory.temporary), rel=0.05)


def test_frozen_weights_get_no_gradient_product(measure):
    model = build(BF16).requires_grad_(False)
    for layer in model.model.layers:
        a, b = (torch.nn.Parameter(torch.empty(shape, device="meta")) for shape in ((16, 2048), (2048, 16)))
        lora.attach(layer.self_attn.q_proj, a, b, 2.0)
    assert len(measure(model, *pack(groups(1, 9, 9), 8192, "meta")).products) == 28 * (4 + 4 + 6)


@pytest.mark.parametrize(("prompt", "answer"), [(7000, 512), (4000, 4000)])
def test_a_group_past_the_budget_takes_no_more_memory_than_the_budget(measure, prompt, answer):
    model = build()
    (large,) = pack(groups(1, prompt, answer), 8192, "meta", PassMemory.of(model, BF16))
    assert len(large.tokens) > 10_000
    assert measure(model, large).peak <= 1.03 * measure(model, *pack(groups(4, 512, 193), 8192, "meta")).peak
