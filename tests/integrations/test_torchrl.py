import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("torchrl", reason="torchrl is not installed: run tests/peers.sh")

from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE, advantages, functional

from fastrl.integrations import torchrl as ours
from fastrl.integrations.torchrl import _gae

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def episode(*shape):
    """(state_value, next_state_value, reward), (done, terminated)"""
    floats = [torch.randn(shape, requires_grad=True) for _ in range(3)]
    return floats, [torch.rand(shape) < 0.2, torch.rand(shape) < 0.2]


def test_signatures(same_signature):
    assert same_signature(ours.generalized_advantage_estimate, functional.generalized_advantage_estimate)
    assert all(
        same_signature(getattr(ours.GAE, name), getattr(GAE, name)) for name in ("__init__", "forward")
    )


@pytest.mark.parametrize("changed", [False, True])
def test_an_untested_release_that_scans_otherwise_keeps_its_own(monkeypatch, recwarn, changed):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.15.1")
    monkeypatch.setattr(_gae, "_agrees", functools.cache(_gae._agrees.__wrapped__))
    if changed:
        doubled = functools.wraps(scan := advantages.generalized_advantage_estimate)(
            lambda *args, **kwargs: [2 * x for x in scan(*args, **kwargs)]
        )
        monkeypatch.setattr(advantages, "generalized_advantage_estimate", doubled)
    with _gae._on_our_kernels():
        assert (advantages.generalized_advantage_estimate is ours.generalized_advantage_estimate) != changed
    assert any("GAE is left to torchrl 0.15.1" in str(warning.message) for warning in recwarn) == changed


@given(
    seed=st.integers(0, 1000),
    shape=st.lists(st.integers(2, 6), min_size=1, max_size=4),
    gamma=st.sampled_from([1.0, 0.9, torch.tensor(0.7)]),
    lmbda=st.sampled_from([0.0, 0.95, torch.tensor(1.0)]),
    flags=st.integers(1, 2),
    data=st.data(),
)
def test_values_and_gradients(seed, shape, gamma, lmbda, flags, data):
    torch.manual_seed(seed)
    time_dim = data.draw(st.integers(-len(shape), len(shape) - 1)) if len(shape) > 1 else -1
    (floats, ends), upstream = episode(*shape), torch.randn(2, *shape).unbind()
    results = []
    for module in (ours, functional):
        outputs = module.generalized_advantage_estimate(
            gamma, lmbda, *floats, *ends[:flags], time_dim=time_dim
        )
        results.append((outputs, torch.autograd.grad(outputs, floats, upstream)))
    assert_close(*results, **CLOSE)


def test_both_directions_run_on_the_kernel(kernel_calls):
    floats, ends = episode(3, 40, 1)
    ours.generalized_advantage_estimate(0.9, 0.8, *floats, *ends)[0].sum().backward()
    assert kernel_calls == ["gae", "gae"]


@pytest.mark.parametrize(
    "gamma", [torch.linspace(0.5, 1, 12).view(2, 6, 1), torch.tensor(0.9, requires_grad=True)]
)
def test_other_discounts_are_left_to_torchrl(gamma):
    ours._gae._warn_of_fallback.cache_clear()
    floats, ends = episode(2, 6, 1)
    floats = [tensor.detach() for tensor in floats]
    with pytest.warns(RuntimeWarning, match="falls back to TorchRL"):
        result = ours.generalized_advantage_estimate(gamma, 0.8, *floats, *ends)
    assert_close(result, functional.vec_generalized_advantage_estimate(gamma, 0.8, *floats, *ends), **CLOSE)
    assert result[0].requires_grad == gamma.requires_grad


def test_bad_shapes_raise_as_in_torchrl():
    floats, ends = episode(2, 6, 1)
    for module in (ours, functional):
        with pytest.raises(RuntimeError, match="shape"):
            module.generalized_advantage_estimate(0.9, 0.8, *floats, ends[0][..., 0])
        with pytest.raises(RuntimeError, match="time_dim"):
            module.generalized_advantage_estimate(0.9, 0.8, *floats, *ends, time_dim=3)


def rollout():
    done = torch.rand(3, 10, 1) < 0.2
    after = {"observation": torch.randn(3, 10, 4), "reward": torch.randn(3, 10, 1), "done": done}
    after["terminated"] = done & (torch.rand(3, 10, 1) < 0.5)
    return TensorDict({"observation": torch.randn(3, 10, 4), "next": after}, [3, 10])


@pytest.mark.parametrize(
    "settings", [{}, {"average_gae": True, "vectorized": True}, {"differentiable": True}]
)
def test_estimator(settings, kernel_calls):
    settings = {"gamma": 0.9, "lmbda": 0.8, "value_network": ValueOperator(torch.nn.Linear(4, 1)), **settings}
    data, results = rollout(), []
    for estimator in (ours.GAE(**settings), GAE(**settings)):
        filled = estimator(data.clone())
        results.append((filled["advantage"], filled["value_target"], estimator.value_estimate(data.clone())))
    assert_close(*results, **CLOSE)
    assert kernel_calls == ["gae", "gae"]  # ours twice, and TorchRL's own is as it was
    assert advantages.generalized_advantage_estimate is functional.generalized_advantage_estimate


def test_clip_ppo_loss_accepts_the_estimator(kernel_calls):
    network = TensorDictModule(torch.nn.Linear(4, 3), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        network, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic, data, results = ValueOperator(torch.nn.Linear(4, 1)), actor(rollout()).detach(), []
    for kind in (ours.GAE, GAE):
        loss = ClipPPOLoss(actor, critic)
        loss.make_value_estimator(kind(gamma=0.9, lmbda=0.8, value_network=critic))
        terms = loss(data.clone())
        total = terms["loss_objective"] + terms["loss_critic"]
        results.append((total, torch.autograd.grad(total, [*actor.parameters(), *critic.parameters()])))
    assert_close(*results, **CLOSE)
    assert kernel_calls == ["gae"]
