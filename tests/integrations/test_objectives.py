"""The policy-gradient loss and GDPO's advantages, against TRL's and verl's own."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastrl import Experience, Trajectory
from fastrl.algorithms import ALGORITHMS
from fastrl.learner.losses import policy_gradient_loss
from fastrl.types import Turn

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
ROWS, WIDTH = 6, 5
seeds = st.integers(0, 1000)


def micro_batch(seed):
    """Likely and unlikely tokens, with ratios on both sides of every bound, but none of mere rounding."""
    torch.manual_seed(seed)
    mask = torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (ROWS, 1))
    logp, old, reference = (-2 * torch.rand(3, ROWS, WIDTH).square() * 2 * mask).unbind()
    gap = torch.randn(ROWS, WIDTH) / 2
    out = SimpleNamespace(
        logp=logp.clone().requires_grad_(),
        entropy=(torch.rand(ROWS, WIDTH) * mask).requires_grad_(),
        sampler_logp=(old + gap + gap.sign() / 100) * mask,
        mask=mask,
        total_actions=int(mask.sum()),
        total_episodes=ROWS,
    )
    return out, torch.randn(ROWS), old, reference


def ours(name, out, advantages, old, reference=None, **settings):
    own = {key: getattr(ALGORITHMS[name], key) for key in ("clip", "clip_high", "surrogate", "reduction")}
    return policy_gradient_loss(out, advantages, old, reference, max_tokens=WIDTH, **own | settings)


def assert_same_loss(actual, expected, out):
    results = [
        (loss, torch.autograd.grad(loss, [out.logp, out.entropy], materialize_grads=True))
        for loss in (actual, expected)
    ]
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize(
    ("name", "function", "settings", "mode"),
    [
        ("cispo", "cispo", {"clip_ratio_low": 1.0, "clip_ratio_high": 4.0}, "token-mean"),
        ("sapo", "sapo", {}, "seq-mean-token-mean"),
        ("dppo", "dppo_tv", {"clip_ratio_low": 0.15, "clip_ratio_high": 0.15}, "seq-mean-token-sum-norm"),
    ],
)
@given(seed=seeds, against=st.sampled_from(["learner", "sampler"]))
def test_verls_objectives(verl, name, function, settings, mode, seed, against):
    out, advantages, old, _ = micro_batch(seed)
    config = verl.config.ActorConfig(
        strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, clip_ratio_c=1e4, **settings
    )
    weights = (old - out.sampler_logp).exp().clamp(max=2) if against == "learner" else None
    expected, metrics = verl.algos.get_policy_loss_fn(function)(
        old if against == "learner" else out.sampler_logp,
        out.logp,
        advantages[:, None].expand(ROWS, WIDTH),
        out.mask,
        mode,
        config,
        weights,
    )
    loss, means = ours(name, out, advantages, old, old_logprobs=against)
    assert_same_loss(loss, expected, out)
    assert means["clip_fraction"].item() == pytest.approx(metrics["actor/pg_clipfrac"], abs=1e-6)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """TRL's, with two reward functions. One has nothing to say of some completions."""
    trl = pytest.importorskip("trl", reason="run tests/peers.sh")
    from integrations import trl_runs

    def long(completion_ids, **_):
        return [None if len(ids) % 3 == 0 else 100.0 * len(ids) for ids in completion_ids]

    folder = tiny.save(tmp_path_factory.mktemp("trl"))
    settings = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.3]}
    config = trl.GRPOConfig(f"{folder}/out", **trl_runs.DEFAULTS | settings, use_bias_correction_kl=False)
    data = trl_runs.Dataset.from_dict({"prompt": trl_runs.PROMPTS})
    return trl.GRPOTrainer(str(folder), [trl_runs.reward, long], config, data, rollout_func=trl_runs.scripted)


@pytest.mark.parametrize(("name", "cap"), [("cispo", 5.0), ("sapo", 0.2), ("dapo", 0.28), ("dr_grpo", 0.2)])
@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_trls_loss_with_importance_weights_kl_and_entropy(trainer, monkeypatch, name, cap, mode):
    out, advantages, old, reference = micro_batch(len(name + mode))
    theirs = {
        "loss_type": name,
        "epsilon_high": cap,
        "beta": 0.1,
        "entropy_coef": 0.2,
        "_entropy_bonus_enabled": True,
        "max_completion_length": WIDTH,
        "use_vllm": True,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": mode,
        "vllm_importance_sampling_clip_min": 0.6,
        "vllm_importance_sampling_clip_max": 1.5,
        "_get_per_token_logps_and_entropies": lambda *_, **__: (out.logp, out.entropy, None),
    }
    for key, value in theirs.items():
        monkeypatch.setattr(trainer, key, value)
    inputs = dict.fromkeys(
        ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], out.mask.long()
    )
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference}
    inputs |= {"sampling_per_token_logps": out.sampler_logp, "num_items_in_batch": out.mask.sum()}
    expected = trainer._compute_loss(trainer.model.eval(), inputs)
    bounds = {"importance_mode": mode, "importance_floor": 0.6, "importance_cap": 1.5}
    loss, means = ours(name, out, advantages, old, reference, kl_coef=0.1, entropy_coef=0.2, **bounds)
    assert_same_loss(loss, expected, out)
    assert means["kl"].item() == pytest.approx(trainer._metrics["eval"]["kl"][-1], abs=1e-5)
    assert mode.endswith("truncate") or 0 < means["importance_masked"] < 1


def test_trls_gdpo(trainer):
    trainer.model.train()
    batch = trainer._generate_and_score_completions(
        [{"prompt": p} for p in ("a", "b", "c") for _ in range(4)]
    )
    rows = [
        ids[mask.bool()].tolist()
        for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    paid = list(zip(*(function(rows) for function in trainer.reward_funcs), strict=True))
    assert any(None in rewards for rewards in paid)
    episodes = [
        Trajectory(
            [1, 2], [Turn(1, 2, 0.0)], [0.0], i // 4, info={"rewards": dict(zip("ab", x, strict=True))}
        )
        for i, x in enumerate(paid)
    ]
    advantages = ALGORITHMS["gdpo"].advantages(Experience.of(episodes, 1, reward_weights=[1.0, 0.3]))
    assert_close(advantages.float(), batch["advantages"], **CLOSE)
