"""The update of two ranks is that of one process on the same episodes."""

import forked
import numpy as np
import pytest
from distributed import on_rank

UNEVEN, LONELY, NOTHING = ["live", "live", "flat", "lost", "live"], ["lost", "live"], ["lost", "lost"]
TIED = {"tie_word_embeddings": True}
CASES = {
    "dr_grpo": ({}, TIED),
    "grpo with a KL": ({"algorithm": "grpo", "kl_coef": 0.5, "kl_target": 0.01, "kl_horizon": 10}, {}),
    "ppo": ({"algorithm": "ppo", "kl_coef": 0.5, "epochs": 2}, TIED),
    "rebn, recomputed": ({"algorithm": "rebn", "gamma": 0.9, "activation_checkpointing": True}, {}),
    "reinforce++ with LoRA": ({"algorithm": "reinforce++", "kl_coef": 0.5, "lora_rank": 1}, {}),
    "gspo, not native": ({"algorithm": "gspo"}, {"hidden_act": "gelu"}),
}


@pytest.mark.parametrize("how", ["plain", "sharded"])
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_update_as_one(pair, case, how):
    arguments = (*CASES[case], [UNEVEN, LONELY, NOTHING])
    expected, parameters = on_rank.updates("alone", *arguments)
    (first, held), (second, _) = pair.run(on_rank.updates, how, *arguments)
    assert held / parameters == pytest.approx(0.5 if how == "sharded" else 1, abs=0.02)

    shares = [sorted([ours[2], theirs[2]]) for ours, theirs in zip(first, second, strict=True)]
    assert (shares[0][0] > 0, shares[1], shares[2]) == (True, [0, 3], [0, 0])
    for (metrics, advantages, _, state), ours, theirs in zip(expected, first, second, strict=True):
        assert ours[0] == forked.alike(metrics, 1e-3)
        assert ours[0]["trained_tokens"] == theirs[0]["trained_tokens"] >= metrics["trained_tokens"] - 2
        np.testing.assert_allclose(ours[1], advantages, atol=1e-4)
        for name, tensor in state.items():
            # Adam moves a weight by 1e-3 even for a gradient that is mostly rounding.
            tolerance = 2e-4 if name.startswith("weight") else 1e-3 * abs(tensor).max()
            np.testing.assert_allclose(ours[3][name], tensor, atol=tolerance, rtol=0, err_msg=name)
            np.testing.assert_array_equal(ours[3][name], theirs[3][name], err_msg=name)
    assert expected[0][0]["grad_norm"] > 0.01  # so it was clipped


def test_shards_leave_the_residual_stream_in_float32(pair):
    assert pair.run(on_rank.layer_input_dtypes)[0] == {"torch.float32"}


def test_shards_are_gathered_in_bfloat16_as_on_a_gpu(pair):
    arguments = (*CASES["ppo"], [UNEVEN])
    ((_, _, _, expected),), _ = on_rank.updates("alone", *arguments)
    ((_, _, _, state),), _ = pair.run(on_rank.updates, "sharded", *arguments, True)[0]
    exact, rough = (np.concatenate([x[n].ravel() for n in x if "exp_avg" in n]) for x in (expected, state))
    assert rough.dtype == np.float32
    assert 1e-4 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < 0.2
