"""An update that starts from what the engine has computed gives the gradient of transformers in float64."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from learner import batches
from learner.batches import assert_close, gradients

from fastrl import Learner, SamplingParams
from fastrl.models import lora
from fastrl.models.blocks.work import Work
from fastrl.models.families import describe
from fastrl.ops.backends import cpu
from fastrl.ops.products import product
from fastrl.types import Trajectory, Turn

PARAMS = SamplingParams(n=3, max_tokens=6, seed=0, temperature=0.8, ignore_eos=True)


@pytest.fixture
def multiplied(monkeypatch):
    """The rows of each forward product that a layer or the head computes for the policy."""
    rows, multiply = [], Work._multiply

    def counted(self, role, x):
        rows.append(len(x))
        return multiply(self, role, x)

    def counted_product(a, b, dtype, total=None):
        if total is None:
            rows.append(len(a))
        return product(a, b, dtype, total)

    monkeypatch.setattr(Work, "_multiply", counted)
    monkeypatch.setattr("fastrl.models.cpu_head.product", counted_product)
    return rows


def make(model=None, **options):
    learner = Learner(model or tiny.model("qwen3"), temperature=0.8, learning_rate=1e-2, **options)
    with torch.no_grad():
        for matrix in lora.matrices(learner.model).values():
            matrix.b.normal_(0, 0.1)
    return learner


def play(learner, turns=1, lengths=(21, 4)):
    """Later turns are found in the prefix cache, and go on from the slots of the earlier ones."""
    groups = learner.engine.generate(tiny.prompts(*lengths), PARAMS)
    episodes = [
        (g, c.prompt_token_ids + c.token_ids, [len(c.prompt_token_ids)])
        for g, cs in enumerate(groups)
        for c in cs
    ]
    for turn in range(1, turns):
        prompts = [ids + tiny.prompts(3, seed=turn)[0] for _, ids, _ in episodes]
        replies = [group[0].token_ids for group in learner.engine.generate(prompts, PARAMS)]
        episodes = [
            (g, p + r, [*starts, len(p)])
            for (g, _, starts), p, r in zip(episodes, prompts, replies, strict=True)
        ]
    return [Trajectory(ids, [Turn(s, s + 6, None) for s in starts], [], g) for g, ids, starts in episodes]


def loss(out, advantages):
    return (0.3 * out.entropy + out.logp * advantages[:, None]).sum()


def check(learner, episodes, tolerance=1e-4):
    advantages, theirs = torch.randn(len(episodes)), batches.exact(learner.model)
    theirs.zero_grad()
    total = 0
    for episode, advantage in zip(episodes, advantages, strict=True):
        logp, entropy = batches.distributions(theirs, episode, 0.8)
        total = total + (0.3 * entropy + logp * advantage).sum()
    total.backward()
    learner.zero_grad()
    metrics = learner.forward_backward(episodes, loss, advantages=advantages)
    assert metrics["loss"] == pytest.approx(total.item(), rel=tolerance, abs=10 * tolerance)
    assert_close(gradients(learner.model), gradients(theirs), tolerance)


@pytest.mark.parametrize("variant", ["llama-biases", "llama-tied", "qwen3-odd-sizes", "mistral-sliding"])
@pytest.mark.parametrize("rank", [0, 3])
def test_no_forward_product_is_computed_again(variant, rank, multiplied):
    learner = make(tiny.model(**tiny.VARIANTS[variant]), lora_rank=rank, micro_batch_tokens=60)
    check(learner, play(learner, turns=2))
    assert multiplied == []


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family(family, multiplied):
    """An engine does not keep logits that it has capped."""
    learner = make(tiny.model(**tiny.FAMILIES[family]))
    episodes = play(learner)
    check(learner, episodes, 3e-4)
    assert bool(multiplied) == (describe(learner.model).logit_cap is not None)
    check(learner, [*episodes, *batches.episodes(1)], 3e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_moe_text"])
def test_micro_batches_that_share_a_prompt_start_from_it_too(family, multiplied):
    learner = make(tiny.model(**tiny.FAMILIES[family]), micro_batch_tokens=20)
    (group,) = learner.engine.generate(tiny.prompts(25), replace(PARAMS, n=16))
    episodes = [Trajectory(c.prompt_token_ids + c.token_ids, [Turn(25, 31, None)], [], 0) for c in group]
    check(learner, episodes, 3e-4)
    assert bool(multiplied) == (describe(learner.model).logit_cap is not None)
    assert learner.forward_backward(episodes, lambda out: out.logp.sum())["trained_tokens"] < 25 + 16 * 6


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_5_moe_text"])
def test_adapted_experts_are_read_as_they_are_stored(family, multiplied, cpu_level):
    model = tiny.model(**tiny.FAMILIES[family])
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    learner = make(model, lora_rank=3, dtype="float32")
    assert {p.dtype for name, p in model.named_parameters() if name.endswith("_proj")} == {torch.bfloat16}
    assert learner.plan.sampling["engine"] == 0
    check(learner, play(learner, lengths=(150, 4)), 3e-4)
    assert multiplied == []


def test_adapted_experts_can_be_recomputed():
    learner = make(tiny.model(**tiny.FAMILIES["granitemoe"]), lora_rank=3, activation_checkpointing=True)
    check(learner, batches.episodes(1), 3e-4)


def test_what_was_kept_yields_to_another_routing():
    learner, plain = (make(tiny.model(**tiny.FAMILIES["granitemoe"])) for _ in range(2))
    (group,) = learner.engine.generate(tiny.prompts(9), PARAMS)
    group = [replace(reply, routing=(reply.routing + 1) % 7) for reply in group]
    torch.testing.assert_close(learner.logprobs(group), plain.logprobs(group))


def test_any_budget_cache_and_micro_batch_give_the_same_gradient(multiplied):
    draw, shares = random.Random(0), set()
    for budget in [0, 100, *(draw.randrange(5_000, 300_000) for _ in range(8))]:
        learner = make(
            kept_bytes=budget,
            lora_rank=draw.choice([0, 2]),
            micro_batch_tokens=draw.choice([25, 1000]),
            activation_checkpointing=draw.random() < 0.3,
            engine_options={"max_batch": draw.choice([2, 256]), "cache_bytes": draw.choice([None, 60_000])},
        )
        multiplied.clear()
        check(learner, [*play(learner, draw.randint(1, 2)), *batches.episodes(1)])
        shares.add(sum(multiplied))
    assert len(shares) > 5


def test_nothing_outlives_the_weights_that_made_it():
    learner = make()
    episodes = play(learner)
    check(learner, episodes)
    learner.step()
    check(learner, episodes)
    episodes = play(learner)
    learner.model.model.layers[0].mlp.up_proj.weight.data[3] += 0.5  # of which torch keeps no record
    check(learner, episodes)


def trained(learner):
    return {name: p for name, p in learner.model.named_parameters() if p.requires_grad}


def moved(learner):
    return {name: p.detach() - 0.02 * p.grad.sign() for name, p in trained(learner).items()}


CHANGES = {
    "its optimiser": lambda learner: learner.optimizer.step(),
    "another optimiser": lambda learner: torch.optim.AdamW(
        trained(learner).values(), 0.02, fused=True
    ).step(),
    "the model's state": lambda learner: learner.model.load_state_dict(moved(learner), strict=False),
    "its state": lambda learner: learner.load_state_dict(
        {f"weight/{k}": x for k, x in moved(learner).items()}
    ),
    "data": lambda learner: [trained(learner)[k].data.copy_(x) for k, x in moved(learner).items()],
    "new data": lambda learner: [setattr(trained(learner)[k], "data", x) for k, x in moved(learner).items()],
}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"lora_rank": 2}, 1e-4),
        ({"dtype": "bfloat16"}, 0.2),
        ({"engine_options": {"dtype": "bfloat16"}}, 0.2),
    ],
)
def test_any_change_from_outside_reaches_a_held_engine_and_the_update(options, tolerance):
    prompts = tiny.prompts(21, 4)

    def gap(samples):
        model = batches.exact(learner.model)
        return max(
            (batches.distributions(model, episode, 0.8)[0] - torch.tensor(c.logprobs)).abs().mean()
            for c in samples
            for episode in [Trajectory(c.prompt_token_ids + c.token_ids, [Turn(21, 27, None)], [], 0)]
        )

    for name, change in CHANGES.items():
        learner = make(**options)
        engine = learner.engine
        before, version = engine.generate(prompts, PARAMS)[0], engine.version
        check(learner, episodes := play(learner), tolerance)
        change(learner)
        assert gap(engine.generate(prompts, PARAMS)[0]) < tolerance < gap(before), name
        assert engine.version == version + 1
        check(learner, episodes, tolerance)
        change(learner)
        check(learner, episodes, tolerance)


def test_the_learners_optimiser_reaches_requests_that_are_under_way():
    learner = make()
    engine = learner.engine
    check(learner, play(learner))
    engine.submit([5, 6], PARAMS), engine.step()
    version = engine.version
    learner.optimizer.step()
    assert engine.version == version + 1


def test_an_interrupted_step_leaves_no_empty_slot(monkeypatch):
    learner = make()
    episodes = play(make())
    with monkeypatch.context() as patch:
        patch.setattr(cpu.native, "Step", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            play(learner)
    check(learner, episodes)


def test_the_reference_is_computed_and_not_recalled():
    learner = Learner(tiny.model(), lora_rank=2, learning_rate=1e-2, temperature=0.8)
    start = batches.exact(learner.model)
    check(learner, play(learner))
    learner.step()
    episodes = play(learner)
    expected = torch.stack([batches.distributions(start, episode, 0.8)[0] for episode in episodes])
    torch.testing.assert_close(
        learner.logprobs(episodes, reference=True), expected.float(), atol=1e-4, rtol=0
    )


def test_samples_that_are_not_for_training_take_none_of_the_budget(multiplied):
    learner = make(kept_bytes=400_000)
    with learner.keeping_nothing():
        play(learner, lengths=(21, 200))
    check(learner, play(learner))
    assert multiplied == []


@pytest.mark.parametrize("rank", [0, 3])
def test_in_bfloat16_it_is_as_close_as_the_plain_pass(rank, multiplied):
    learner = make(tiny.model("qwen3").bfloat16(), dtype="bfloat16", lora_rank=rank)
    check(learner, play(learner), 0.05)
    assert multiplied == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_base_is_held_once_in_its_stored_precision_beside_float32_products(tmp_path, dtype):
    tiny.model(**tiny.VARIANTS["llama-biases"]).to(dtype).save_pretrained(tmp_path)
    learner = Learner.from_pretrained(
        tmp_path, lora_rank=2, temperature=0.8, learning_rate=1e-2, reference=True
    )
    for _ in range(2):
        check(learner, play(learner))
        learner.step()
    check(learner, batches.episodes())
    assert {p.dtype for p in learner.model.parameters() if not p.requires_grad} == {dtype}
    read = learner.engine._core.runner.weights.layers[1]
    assert read.gate_up.weight.data_ptr() == learner.model.model.layers[1].mlp.gate_proj.weight.data_ptr()
