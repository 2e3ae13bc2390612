import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.testing import assert_close

pytest.importorskip("torchrl", reason="torchrl is not installed: run tests/peers.sh")

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrl_dialogue.py"
CLOSE = {"atol": 1e-4, "rtol": 1e-3}


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def steps(example):
    """(batch, the model as it was when the batch was collected), for three batches."""
    torch.manual_seed(0)
    model, tokenizer = example.warmed_up(steps=30, seed=0)
    return [(data, copy.deepcopy(model)) for data in example.train(model, tokenizer, 3, episodes=8, seed=0)]


def logprobs(model, data):
    """Each reply's, by transformers alone."""
    result = []
    for turn in data.reshape(-1):
        reply = turn["action"][turn["action"] >= 0]
        table = tiny.logprobs(model, turn["tokens"][: turn["length"]].tolist(), reply.tolist())
        result.append(table.gather(1, reply[:, None])[:, 0])
    return result


def test_each_batch_comes_from_the_newest_weights(steps):
    for data, model in steps:
        assert data["next", "terminated"][..., 0].tolist() == [[False] * 4 + [True]] * 8
        sampled = data["action_log_prob"][data["action"] >= 0]
        assert_close(sampled, torch.cat(logprobs(model, data)).float(), **CLOSE)


def test_advantages_run_along_each_episode(steps):
    data, _ = steps[-1]
    rewards, values = data["next", "reward"][..., 0], data["state_value"][..., 0]
    assert rewards.any()
    assert values.any()
    advantage, later = 0, 0
    for turn in reversed(range(5)):
        advantage = rewards[:, turn] + later - values[:, turn] + 0.8 * advantage
        later = values[:, turn]
        assert_close(data["advantage"][:, turn, 0], advantage, **CLOSE)


def test_the_loss_has_the_policy_gradient(example, steps):
    data, model = steps[-1]
    turns, weights = data.reshape(-1), list(model.parameters())
    advantages = turns["advantage"][:, 0]
    advantages = (advantages - advantages.mean()) / advantages.std()
    gain = sum(a * logp.sum() for a, logp in zip(advantages, logprobs(model, data), strict=True))
    expected = torch.autograd.grad(-gain / turns["action"].numel(), weights)
    _, loss = example.objectives(model)
    assert_close(torch.autograd.grad(loss(turns)["loss_objective"], weights), expected, **CLOSE)


def test_an_update_favours_the_replies_that_did_better(steps):
    (data, before), (_, after) = steps[:2]
    pairs = zip(logprobs(after, data), logprobs(before, data), strict=True)
    change = torch.stack([(new - old).sum() for new, old in pairs]).detach()
    assert torch.corrcoef(torch.stack([change, data["advantage"].flatten()]))[0, 1] > 0.2


def test_the_command(example, capsys):
    example.main(["--warm-up", "1", "--steps", "1", "--episodes", "2"])
    assert "step 0: reward 0." in capsys.readouterr().out
