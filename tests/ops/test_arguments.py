"""Bad input gives an error that names the argument, before any kernel sees it."""

import math

import pytest
import torch
from oracles import OPS, call, each_op, example

from fastrl import ops

TENSORS = [(name, argument) for name in OPS for argument in example(name).tensors]
each_tensor = pytest.mark.parametrize(("name", "argument"), TENSORS)
# The others are measured against these.
LEADING = {"logits", "weight", "rewards", "logp"}


def run(name, backend=None, **changes):
    case = example(name)
    return case.op(**(case.tensors | case.settings | changes), backend=backend)


def spoiled(name, argument, spoil):
    return run(name, **{argument: spoil(example(name).tensors[argument].detach())})


@each_tensor
@pytest.mark.parametrize(
    "spoil",
    [lambda x: "text", lambda x: x.to(torch.complex64), torch.Tensor.to_sparse],
    ids=["str", "complex", "sparse"],
)
def test_wrong_type_dtype_or_layout(name, argument, spoil):
    with pytest.raises(TypeError, match=rf"^{argument} "):
        spoiled(name, argument, spoil)


@each_tensor
def test_wrong_rank(name, argument):
    with pytest.raises(ValueError, match=rf"^({argument}|tokens) has shape \[.*; expected"):
        spoiled(name, argument, lambda x: x[None, None])


@pytest.mark.parametrize(
    ("name", "argument"), [x for x in TENSORS if x[1] not in LEADING and x != ("value_loss", "values")]
)
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [(lambda x: x[..., 1:], "has shape"), (lambda x: x.to("meta"), "is on device meta")],
    ids=["size", "device"],
)
def test_disagreeing_size_or_device(name, argument, spoil, fault):
    with pytest.raises(ValueError, match=rf"^{argument} {fault}"):
        spoiled(name, argument, spoil)


@pytest.mark.parametrize(
    ("name", "argument", "dtype"),
    [
        ("logprobs", "logits", torch.int64),
        ("logprobs", "tokens", torch.float32),
        ("logprobs", "tokens", torch.bool),
        ("linear_logprobs", "weight", torch.int8),
        ("linear_logprobs", "tokens", torch.float32),
        ("ppo_loss", "logp", torch.int64),
        ("sample", "logits", torch.int32),
        ("sample", "top_k", torch.float32),
        ("sample", "seed", torch.float32),
    ],
    ids=str,
)
def test_floats_and_integers_are_not_interchangeable(name, argument, dtype):
    with pytest.raises(TypeError, match=rf"^{argument} has dtype {dtype}"):
        spoiled(name, argument, lambda x: x.to(dtype))


@pytest.mark.parametrize(
    ("name", "argument"), [("logprobs", "logits"), ("sample", "logits"), ("linear_logprobs", "weight")]
)
def test_an_empty_last_axis(name, argument):
    with pytest.raises(ValueError, match=rf"^{argument} has shape .* at least 1"):
        spoiled(name, argument, lambda x: x[..., :0])


@pytest.mark.parametrize("name", ["logprobs", "logprobs_and_entropy", "linear_logprobs"])
@pytest.mark.parametrize("token", [11, -1, -101, 2**32 + 1, -(2**63)])
def test_a_token_outside_the_vocabulary(target, name, token):
    case = example(name)
    case.tensors["tokens"][1, 2], case.tensors["tokens"][0, 0] = token, -100
    if target.device == "cpu":
        with pytest.raises(ValueError, match=rf"^tokens holds the id {token}, outside .*\[0, 11\)"):
            call(target, case.op, **case.tensors)
    else:
        result = call(target, case.op, **case.tensors)
        logp = result[0] if isinstance(result, tuple) else result
        assert logp.isnan().nonzero().tolist() == [[1, 2]]


BAD_SETTINGS = {
    "logprobs": {"temperature": [0, -1.0, math.inf]},
    "linear_logprobs": {
        "temperature": [0],
        "logit_scale": [0, -1.0, math.inf],
        "softcap": [0, -1.0, math.inf],
    },
    "gae": {"gamma": [-0.1, 1.1], "lam": [-0.1, 1.1]},
    "discounted_returns": {"gamma": [2]},
    "ppo_loss": {
        "clip": [-0.1],
        "clip_high": [-0.1],
        "dual_clip": [1.0, 0, math.nan],
        "kl_coef": [-0.1, math.inf],
        "normalizer": [-1, math.inf, torch.ones(2), torch.tensor(-1.0), torch.tensor(math.nan)],
        "kl_estimator": ["k4", ["k3"]],
        "ratio": ["turn"],
        "reduction": ["mean"],
    },
    "value_loss": {"clip": [-0.1], "max_length": [0, math.inf], "reduction": ["mean"]},
    "sample": {
        "temperature": [
            -1.0,
            math.inf,
            torch.tensor([1, -1, 1]),
            [1.0, math.nan, 1.0],
            [1.0],
            [1.0, None, 1.0],
        ],
        "top_k": [-2, 2.5, torch.tensor([1, 2, -5])],
        "top_p": [-0.1, 1.1, torch.tensor([0.5, 0.5, 90])],
        "min_p": [-0.1, 1.1],
        "seed": [1.5],
    },
}


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        (name, setting, value)
        for name, settings in BAD_SETTINGS.items()
        for setting, values in settings.items()
        for value in (*values, math.nan, "1")
    ],
    ids=str,
)
def test_a_bad_setting(name, setting, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{setting} "):
        run(name, **{setting: value})


def test_settings_that_need_another():
    with pytest.raises(ValueError, match=r"kl_coef .* no ref_logp"):
        run("ppo_loss", ref_logp=None)
    with pytest.raises(ValueError, match="needs max_length"):
        run("value_loss", max_length=None)


@each_op
def test_an_unknown_backend(name):
    with pytest.raises(ValueError, match=r"^backend must be one of .*; not 'gpu'"):
        run(name, backend="gpu")


def test_a_backend_that_cannot_run_is_an_error_and_not_a_fallback():
    with pytest.raises(RuntimeError, match=r"backend 'cpu' cannot run logprobs: .*float64"):
        ops.logprobs(torch.zeros(1, 3, dtype=torch.float64), torch.tensor([0]), backend="cpu")
    with pytest.raises(RuntimeError, match="backend 'cpu' cannot run gae"):
        ops.discounted_returns(torch.zeros(1, 3, device="meta"), backend="cpu")
