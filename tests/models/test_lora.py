"""LoRA against peft, and activation checkpointing against keeping everything."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastrl.models import lora
from fastrl.models.families import why_not_native
from fastrl.models.loading import load_model, save_model
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.models.recompute import checkpoint_layers
from fastrl.models.working import WorkingWeights
from fastrl.types import Trajectory, Turn

PROMPT, *ANSWERS = tiny.prompts(7, 5, 9, 2)
EPISODES = [Trajectory(PROMPT + a, [Turn(7, 7 + len(a), 0.0)], [0.0] * len(a), 0) for a in ANSWERS]
(BATCH,) = pack(EPISODES, 100)


def with_adapter(model, rank=3, targets=()):
    lora.add_adapter(model, rank, 5.0, targets)
    with torch.no_grad():
        for layer in lora.adapted(model).values():
            layer.lora_B.normal_(0, 0.1)
    return model


def gradients(model):
    (logp,) = packed_logprobs(model, BATCH, into_grad=True)
    logp.sum().backward()
    return logp.sum(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("settings", "rank", "targets"),
    [
        (tiny.VARIANTS["llama-biases"], 1, ()),
        (tiny.VARIANTS["llama-tied"], 4, ("v_proj", "layers.1.mlp.up_proj")),
        (tiny.VARIANTS["qwen3-odd-sizes"], 19, ()),
        ({"kind": "gpt2"}, 3, ()),
        ({"kind": "gemma2"}, 3, ("q_proj", "down_proj")),
    ],
)
def test_peft_reads_the_adapter_and_gives_the_same_gradients(tmp_path, settings, rank, targets):
    peft = pytest.importorskip("peft")
    model = with_adapter(tiny.model(**settings), rank, targets)
    assert bool(why_not_native(model)) == (settings.get("kind") in tiny.FALLBACK)
    save_model(model, tiny.tokenizer(), tmp_path / "model")
    lora.save_adapter(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(tiny.model(**settings), tmp_path / "adapter", is_trainable=True)
    theirs = theirs.eval().double()
    expected = sum(tiny.logprobs(theirs, PROMPT, a)[range(len(a)), a].sum() for a in ANSWERS)
    expected.backward()
    wanted = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): p.grad.float()
        for name, p in theirs.named_parameters()
        if p.requires_grad
    }

    total, grads = gradients(model)
    assert total.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(grads, wanted, rtol=1e-3, atol=2e-4)
    merged = load_model(tmp_path / "model", torch.float32)
    torch.testing.assert_close(
        *(tiny.logprobs(m, PROMPT, ANSWERS[1]) for m in (merged, theirs)), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba"])
def test_off_is_the_base_and_merged_is_on(kind):
    model, plain = with_adapter(tiny.model(kind)), tiny.model(kind).requires_grad_(False)
    with lora.switched_off(model):
        (off,) = packed_logprobs(model, BATCH)
    assert torch.equal(off, *packed_logprobs(plain, BATCH))
    assert not off.requires_grad
    plain.load_state_dict(dict(lora.Merged(model, model.state_dict())))
    (on,) = packed_logprobs(model, BATCH)
    torch.testing.assert_close(on, *packed_logprobs(plain, BATCH), rtol=0, atol=1e-4)
    assert (on - off).abs().max() > 0.01


def test_nothing_the_size_of_a_frozen_matrix_is_made():
    def largest_new_tensor(model):
        sizes, known = [], {p.untyped_storage().data_ptr() for p in model.parameters()}

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                for x in result if isinstance(result, tuple) else [result]:
                    if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() not in known:
                        sizes.append(x.numel())
                return result

        with Watch():
            gradients(model)
        return max(sizes)

    wide = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 4}
    adapted = with_adapter(tiny.model(**wide))
    WorkingWeights(adapted, torch.float32)
    assert largest_new_tensor(adapted) < 128 * 128
    assert largest_new_tensor(tiny.model(**wide)) >= 128 * tiny.VOCAB


@pytest.mark.parametrize("adapt", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(kind, adapt):
    results, kept = [], []
    for recompute in (False, True):
        torch.manual_seed(0)
        model, saved = with_adapter(tiny.model(kind)) if adapt else tiny.model(kind), {}
        if recompute:
            checkpoint_layers(model)
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

        def note(x, saved=saved):
            saved[x.untyped_storage().data_ptr()] = x
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            packed_logprobs(model, BATCH)
        kept.append(sum(x.nbytes for place, x in saved.items() if place not in weights))
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert kept[1] < 0.6 * kept[0]


@pytest.mark.parametrize(
    ("rank", "targets", "cause"),
    [(2, ["qproj"], "'qproj'.*q_proj"), (2, ["lm_head"], "'lm_head'"), (10**12, [], "rank above 32")],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(rank, targets, cause):
    model = tiny.model()
    with pytest.raises(ValueError, match=cause):
        lora.add_adapter(model, rank, 1.0, targets)
    assert all(p.requires_grad for p in model.parameters())
