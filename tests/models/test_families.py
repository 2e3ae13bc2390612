"""Each family's packed pass, against transformers' own model on padded rows in float64."""

import copy

import pytest
import tiny
import torch
from models.test_packed_logprobs import EPISODES, assert_same, naive, packed

from fastrl.learner.adapters import from_peft
from fastrl.models import lora
from fastrl.models.families import describe
from fastrl.models.packing import pack
from fastrl.models.pass_memory import PassMemory
from fastrl.models.recompute import checkpoint_layers
from fastrl.models.spec import EMBEDDING, FINAL_NORM, HEAD
from fastrl.models.working import WorkingWeights

DEVICE, TOLERANCE = ("cuda", 1e-3) if torch.cuda.is_available() else ("cpu", 1e-4)

pytestmark = pytest.mark.filterwarnings("error:fastrl.*(falls back|self-check)", "ignore:.*float64")
each_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def build(family):
    return tiny.model(**tiny.FAMILIES[family])


def adapted(family, **settings):
    model = tiny.model(**tiny.FAMILIES[family] | settings)
    lora.add_adapter(model, 3, 5.0)
    generator = torch.Generator().manual_seed(0)
    for matrix in lora.matrices(model).values():
        matrix.b.data.normal_(0, 0.1, generator=generator)
    return model


@each_family
def test_every_parameter_has_one_role(family):
    model = build(family)
    spec, parameters = describe(model), dict(model.named_parameters())
    named = [name for i in range(len(spec.layers)) for names in spec.names(i).values() for name in names]
    named += [EMBEDDING, FINAL_NORM, *[HEAD] * (not spec.tied)]
    assert sorted(n for n in named if n in parameters or not n.endswith(".bias")) == sorted(parameters)


@each_family
def test_log_probs_and_every_gradient(family):
    model = build(family)
    expected, recomputing, wide = naive(model), copy.deepcopy(model), copy.deepcopy(model).double()
    assert_same(packed(model.to(DEVICE)), expected, TOLERANCE)
    checkpoint_layers(recomputing)
    assert_same(packed(recomputing.to(DEVICE), budget=50, into_grad=True), expected, TOLERANCE)
    assert_same(packed(wide), expected, 1e-4)


def test_a_recurrent_models_group_past_the_budget_still_shares_its_prompt():
    model = tiny.model(**tiny.FAMILIES["qwen3_5_text"] | {"num_hidden_layers": 8, "layer_types": None})
    memory, expected = PassMemory.of(model, torch.float32), naive(model)
    (whole,) = [batch for batch in pack(EPISODES, 30, memory=memory) if batch.recomputed_layers]
    assert len(whole.tokens) > 30
    assert_same(packed(model.to(DEVICE), 30, memory=memory), expected, 3 * TOLERANCE)


@each_family
def test_an_adapters_gradients_in_both_precisions(family):
    # Rounding must not choose other experts, nor be blown up by the norm of a tiny head that is nearly 0.
    experts = tiny.FAMILIES[family].get("num_experts") or tiny.FAMILIES[family].get("num_local_experts")
    model = adapted(family, rms_norm_eps=1e-2, **{"num_experts_per_tok": experts} if experts else {})
    expected, theirs = naive(model), naive(model, dtype=torch.bfloat16)
    narrow = copy.deepcopy(model).to(DEVICE)
    assert_same(packed(model.to(DEVICE), into_grad=True), expected, TOLERANCE)

    def errors(logp, grads):
        squares = ((grads[name].cpu() - x).square().sum() for name, x in expected[1].items() if x is not None)
        return torch.stack([(logp - expected[0]).norm(), sum(squares).sqrt()])

    WorkingWeights(narrow, torch.bfloat16)
    assert (errors(*packed(narrow, into_grad=True)) / errors(*theirs)).max() < 3


@each_family
def test_peft_loads_the_adapter_and_finds_the_same_gradients(family, tmp_path):
    peft, model = pytest.importorskip("peft"), adapted(family)
    lora.save_adapter(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(build(family), tmp_path, is_trainable=True)
    logp, by_peft = naive(theirs)
    for parameter, grad in zip(theirs.parameters(), by_peft.values(), strict=True):
        parameter.expected = grad
    expected = logp, {name: p.expected for name, p in from_peft(theirs).named_parameters()}
    assert len(lora.matrices(model)) == sum(
        p.dim() > 1 and name.startswith("model.layers") and not name.endswith((*lora.PARTS, "_bias"))
        for name, p in model.named_parameters()
        if not name.endswith(("conv1d.weight", "router.weight", "mlp.gate.weight"))
    )
    assert_same(naive(model), expected, 1e-4)
    working = WorkingWeights(model, torch.float32)
    for matrix in lora.matrices(model).values():  # so that the pass must refresh its copies
        matrix.b.data *= 2
    working.refresh()
    for matrix in lora.matrices(model).values():
        matrix.b.detach().mul_(0.5)
    assert_same(packed(model), expected, 1e-4)
