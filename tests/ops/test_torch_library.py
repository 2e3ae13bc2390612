"""The ops inside PyTorch's machinery: opcheck, autocast, inference mode and torch.compile."""

import pytest
import torch
from oracles import OPS, each_op, example
from torch.utils._python_dispatch import TorchDispatchMode

from fastrl import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REGISTERED = {
    "logprobs": "logprobs_and_entropy",
    "logprobs_backward": "logprobs_and_entropy",
    "linear_logprobs": "linear_logprobs_and_entropy",
    "linear_logprobs_backward": "linear_logprobs_and_entropy",
    "gae": "gae",
    "policy_loss": "ppo_loss",
    "value_loss": "value_loss",
    "sample": "sample",
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.name()] = args
        return op(*args, **(kwargs or {}))


@pytest.fixture
def compiled():
    yield lambda function, **options: torch.compile(
        function, fullgraph=True, **{"backend": "aot_eager"} | options
    )
    torch.compiler.reset()


def test_the_table_lists_every_op_that_the_public_ones_reach():
    with Recorder() as recorder:
        for name in OPS:
            example(name, DEVICE).run(None)
    assert {name[8:] for name in recorder.calls if name.startswith("fastrl::")} == set(REGISTERED)


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(name):
    with Recorder() as recorder:
        example(REGISTERED[name], DEVICE).run(None)
    differentiable = not name.endswith("backward")
    args = [
        x.detach().clone().requires_grad_(x.requires_grad and differentiable) if torch.is_tensor(x) else x
        for x in recorder.calls[f"fastrl::{name}"]
    ]
    assert set(torch.library.opcheck(getattr(torch.ops.fastrl, name).default, args).values()) == {"SUCCESS"}


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_changes_no_result(target, name, dtype):
    case = example(name, target.device)
    expected = case.run(target.name)

    def forward_only(*args, **kwargs):
        with torch.autocast(target.device, dtype):
            return case.op(*args, **kwargs)

    torch.testing.assert_close(case.run(target.name, forward_only), expected)
    if target.name != "reference":  # whose backward is torch's own, and so follows autocast
        with torch.autocast(target.device, dtype):
            torch.testing.assert_close(case.run(target.name), expected)


@each_op
def test_inference_mode_and_default_dtype_change_no_result(target, name):
    case = example(name, target.device)
    expected = case.run(target.name)
    with torch.inference_mode():
        frozen = case._replace(tensors={key: x.clone() for key, x in case.tensors.items()}).run(target.name)
    torch.testing.assert_close(frozen, expected[: len(frozen)])
    torch.set_default_dtype(torch.bfloat16)
    try:
        outputs = case._replace(tensors={key: x.detach() for key, x in case.tensors.items()}).run(target.name)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(outputs, frozen)


@pytest.mark.parametrize("name", ["logprobs", "linear_logprobs"])
def test_logprobs_can_be_changed_in_place_before_backward(target, name):
    case = example(name, target.device)
    in_place = case.run(target.name, lambda **given: case.op(**given).mul_(0.5))
    torch.testing.assert_close(in_place, [x / 2 for x in case.run(target.name)])


@pytest.mark.parametrize("name", ["logprobs", "linear_logprobs", "ppo_loss", "value_loss"])
def test_a_second_derivative_is_an_error_and_not_a_silent_zero(name):
    case = example(name, DEVICE)
    leaf = next(iter(case.tensors.values()))
    result = case.op(**case.tensors, **case.settings)
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.autograd.grad(
            (result[0] if isinstance(result, tuple) else result).sum(), leaf, create_graph=True
        )


@each_op
@pytest.mark.parametrize("backend", [None, "reference"])
def test_compiles_to_one_graph(compiled, name, backend):
    case = example(name, DEVICE)
    torch.testing.assert_close(case.run(backend, compiled(case.op)), case.run(backend))


@each_op
def test_one_compiled_graph_serves_every_shape(compiled, name):
    op = compiled(getattr(ops, name), dynamic=True)
    for sizes, stance in [((3, 5, 11), "default"), ((4, 9, 37), "fail_on_recompile")]:
        case = example(name, DEVICE, *sizes)
        with torch.compiler.set_stance(stance):
            actual = case.run(None, op)
        torch.testing.assert_close(actual, case.run(None))


@pytest.mark.parametrize(
    ("name", "setting", "values"),
    [
        ("logprobs", "temperature", [0.5, 0.7, 1.3]),
        ("linear_logprobs", "softcap", [2.0, 3.0, 4.0]),
        ("gae", "gamma", [0.5, 0.7, 0.9]),
        ("ppo_loss", "kl_coef", [0.1, 0.2, 0.0]),
        ("sample", "top_p", [0.2, 0.6, 1.0]),
        # These change at every step, so they must not use up torch's allowance of 8 recompilations.
        ("ppo_loss", "normalizer", range(12)),
        ("sample", "seed", range(12)),
    ],
)
def test_a_compiled_op_follows_a_changing_scalar(compiled, name, setting, values):
    case = example(name, DEVICE)
    case.tensors.pop(setting, None)
    op = compiled(case.op)
    for value in values:
        case.settings[setting] = value
        torch.testing.assert_close(case.run(None, op), case.run(None))


def test_a_compiled_op_still_checks_token_ids(compiled):
    with pytest.raises(ValueError, match="tokens holds the id 3"):
        compiled(ops.logprobs)(torch.zeros(1, 3), torch.tensor([3]))


def test_a_training_step_compiles_with_inductor(compiled):
    def step(logits, tokens, rewards):
        logp = ops.logprobs(logits[:, :-1], tokens[:, 1:])
        return ops.ppo_loss(logp, logp.detach(), ops.discounted_returns(rewards, gamma=0.9)).loss

    logits = torch.randn(2, 6, 11, device=DEVICE, requires_grad=True)
    inputs = (logits, torch.randint(11, (2, 6), device=DEVICE), torch.randn(2, 5, device=DEVICE))
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}  # both only cost time here
    losses = compiled(step, backend="inductor", options=options)(*inputs), step(*inputs)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in losses))
