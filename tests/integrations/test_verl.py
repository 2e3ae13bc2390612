import sys
from importlib import metadata
from types import ModuleType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastrl.integrations import verl as ours

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
FUNCTIONS = {
    "logprobs_from_logits": "functional",
    "entropy_from_logits": "functional",
    "compute_gae_advantage_return": "algos",
    "compute_grpo_outcome_advantage": "algos",
    "compute_policy_loss_vanilla": "algos",
}
MODES = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
seeds = st.integers(0, 1000)


def ragged_mask(rows, steps):
    mask = (torch.rand(rows, steps) < 0.6).long()
    mask[0, :2], mask[1:2] = 1, 0
    return mask


def actor_config(verl, **settings):
    return verl.config.ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **settings)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(verl, same_signature, name):
    assert same_signature(getattr(ours, name), getattr(getattr(verl, FUNCTIONS[name]), name))


@given(seed=seeds, shape=st.lists(st.integers(1, 9), min_size=2, max_size=3))
def test_logprobs_and_entropy(verl, seed, shape):
    torch.manual_seed(seed)
    logits, labels = (3 * torch.randn(shape)).requires_grad_(), torch.randint(shape[-1], shape[:-1])
    upstream = torch.randn(2, *labels.shape)
    results = []
    for module in (ours, verl.functional):
        both = torch.stack([module.logprobs_from_logits(logits, labels), module.entropy_from_logits(logits)])
        results.append((both, torch.autograd.grad(both, logits, upstream)))
    assert_close(*results, **CLOSE)


@given(
    seed=seeds,
    rows=st.integers(1, 5),
    steps=st.integers(2, 70),
    gamma=st.sampled_from([1.0, 0.9, torch.tensor(0.5)]),
    lam=st.sampled_from([0.0, 0.95, 1.0]),
    dtype=st.sampled_from([torch.long, torch.float32]),
)
def test_gae_also_at_masked_steps(verl, seed, rows, steps, gamma, lam, dtype):
    torch.manual_seed(seed)
    inputs = (*torch.randn(2, rows, steps), ragged_mask(rows, steps).to(dtype), gamma, lam)
    expected = verl.algos.compute_gae_advantage_return(*inputs)
    assert_close(ours.compute_gae_advantage_return(*inputs), expected, **CLOSE)


def test_gae_cannot_whiten_one_token(verl):
    for module in (ours, verl.algos):
        with pytest.raises(ValueError, match="mask"):
            module.compute_gae_advantage_return(*torch.ones(2, 1, 2), torch.tensor([[1, 0]]), 1.0, 1.0)


@given(seed=seeds, labels=st.lists(st.sampled_from("abcd"), min_size=1, max_size=12), normalise=st.booleans())
def test_grpo_advantages(verl, seed, labels, normalise):
    torch.manual_seed(seed)
    rewards, mask = torch.randint(3, (len(labels), 4)).float(), ragged_mask(len(labels), 4)
    inputs = (rewards, mask, np.array(labels, dtype=object), 1e-3, normalise)
    expected = verl.algos.compute_grpo_outcome_advantage(*inputs)
    assert_close(ours.compute_grpo_outcome_advantage(*inputs), expected, **CLOSE)


@pytest.mark.parametrize("mode", MODES)
@given(seed=seeds, spread=st.sampled_from([0, 1, 30]), weighted=st.booleans(), ranks=st.integers(1, 3))
def test_policy_loss(verl, mode, seed, spread, weighted, ranks):
    torch.manual_seed(seed)
    info = {"dp_size": ranks, "batch_num_tokens": 99, "global_batch_size": 12, "loss_scale_factor": 50}
    config = actor_config(
        verl,
        clip_ratio_low=None,
        clip_ratio_high=0.3,
        clip_ratio_c=2.0,
        global_batch_info=info if ranks > 1 else {},
    )
    old, noise, advantages = torch.randn(3, 4, 9)
    logp = (old + spread * noise).requires_grad_()
    inputs = (
        old,
        logp,
        advantages,
        ragged_mask(4, 9).bool(),
        mode,
        config,
        torch.rand(4, 9) if weighted else None,
    )
    results = []
    for module in (ours, verl.algos):
        loss, metrics = module.compute_policy_loss_vanilla(*inputs)
        results.append((loss, metrics, torch.autograd.grad(loss, logp)))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("mean", "loss_agg_mode"),
        ("token-mean", "batch_num_tokens"),
        ("seq-mean-token-sum", "global_batch_size"),
    ],
)
def test_policy_loss_refuses_what_verl_does(verl, mode, cause):
    config = actor_config(verl, global_batch_info={"dp_size": 2})
    for module in (ours, verl.algos):
        with pytest.raises(ValueError, match=cause):
            module.compute_policy_loss_vanilla(*torch.ones(4, 2, 3), mode, config)


def test_patch_reaches_imported_names_and_registries(verl, monkeypatch, kernel_calls):
    def importer(name):
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec("from verl.utils.torch_functional import logprobs_from_logits", vars(module))
        return module

    def state():
        functions = [getattr(getattr(verl, home), name) for name, home in FUNCTIONS.items()]
        return functions, dict(verl.algos.ADV_ESTIMATOR_REGISTRY), dict(verl.algos.POLICY_LOSS_REGISTRY)

    before, early = state(), importer("user_script")
    ours.patch()
    try:
        ours.patch()
        late = importer("verl.some_engine")
        assert state()[0] == [getattr(ours, name) for name in FUNCTIONS]
        assert verl.algos.get_adv_estimator_fn("grpo") is ours.compute_grpo_outcome_advantage
        early.logprobs_from_logits(torch.randn(2, 5), torch.tensor([1, 2]))
        verl.functional.entropy_from_logits(torch.randn(2, 5))
        verl.algos.get_adv_estimator_fn("gae")(*torch.ones(3, 2, 3), 1.0, 1.0)
        verl.algos.get_policy_loss_fn("vanilla")(*torch.ones(4, 2, 3), config=actor_config(verl))
        assert kernel_calls == ["logprobs_forward", "logprobs_forward", "gae", "gae", "policy_loss"]
    finally:
        ours.unpatch()
    assert state() == before
    assert early.logprobs_from_logits is late.logprobs_from_logits is before[0][0]
    assert ours.logprobs_from_logits.__module__ == ours.__name__


def test_in_an_untested_release_only_what_agrees_is_replaced(verl, monkeypatch):
    def in_bits(logits):
        return ours.entropy_from_logits(logits) / 0.693

    monkeypatch.setattr(metadata, "version", lambda _: "0.9.2")
    monkeypatch.setattr(verl.functional, "entropy_from_logits", in_bits)
    try:
        with pytest.warns(RuntimeWarning, match=r"entropy_from_logits is left to verl 0\.9\.2"):
            ours.patch()
        left = [
            name
            for name, home in FUNCTIONS.items()
            if getattr(getattr(verl, home), name) is not getattr(ours, name)
        ]
    finally:
        ours.unpatch()
    assert left == ["entropy_from_logits"]
