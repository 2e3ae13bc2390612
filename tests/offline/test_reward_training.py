import copy
from functools import partial

import pytest
import tiny
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, DistilBertConfig

from fastrl import Learner
from fastrl.data.preferences import read_preferences
from fastrl.learner.losses import reward_loss
from fastrl.learner.reward_head import to_score
from fastrl.models.classifier import load_classifier
from fastrl.rewards.loading import load_reward
from fastrl.train import RewardConfig, reward
from fastrl.train.offline import reward_loop


@pytest.fixture(scope="module")
def encoder(models):
    sizes = {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 4, "max_position_embeddings": 64}
    AutoModel.from_config(DistilBertConfig(vocab_size=tiny.VOCAB, **sizes)).save_pretrained(models / "bert")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(models / "bert")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("budget", [1, 1000])
def test_loss_and_gradient_against_transformers(kind, budget, models, encoder):
    model = load_classifier(str(models / kind), seed=0)
    torch.nn.init.normal_((model.classifier if kind == "bert" else model.score).weight)
    oracle = copy.deepcopy(model).double()
    first, second, *answers = tiny.prompts(9, 4, 3, 1, 5, 2, 4)
    rankings = [
        ([first + answer for answer in answers[:3]], [(0, 1), (0, 2), (1, 2)]),
        ([second + answer for answer in answers[3:]], [(0, 1)]),
    ]
    expected = 0
    for rows, pairs in rankings:
        r = [oracle(torch.tensor([row])).logits[0, 0] for row in rows]
        losses = [-(r[i] - r[j]).sigmoid().log() + 0.05 * (r[i] + r[j]) ** 2 for i, j in pairs]
        expected += sum(losses) / len(pairs) / len(rankings)
    expected.backward()

    loss = partial(reward_loss, pairs=[pairs for _, pairs in rankings], center_coef=0.05)
    episodes = [to_score(row) for rows, _ in rankings for row in rows]
    figures = Learner(model, micro_batch_tokens=budget).forward_backward(episodes, loss, together=[3, 2])
    assert figures["loss"] == pytest.approx(expected.item(), rel=1e-4)
    if kind == "llama":
        assert figures["trained_tokens"] == 9 + 4 + 3 + 1 + 5 + 2 + 4
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "end"), [("llama", ""), ("gpt2", ""), ("gpt2", "<end>"), ("bert", "")])
def test_the_saved_model_gives_the_same_centred_scores_everywhere(kind, end, models, encoder, write):
    words = [f"good{end}", "so so", f"very bad{end}"]
    data = write([{"prompt": f"say {i * i}: ", "answers": words, "scores": [3, 2, 1]} for i in range(20)])
    settings = {"learning_rate": 3e-3, "steps": 12, "batch_size": 4, "center_coef": 0}
    summary = reward(RewardConfig(model=models / kind, data=data, out="run", **settings), quiet=True)
    assert summary["eval_before"] == 0.5
    assert summary["eval_after"] > 0.9

    source = reward_loop(RewardConfig(model="run/model", data=data)).source  # only for its split
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    model = AutoModelForSequenceClassification.from_pretrained("run/model")

    def scores(examples):
        cases = [(example.prompt, answer) for example in examples for answer in example.answers]
        texts = [prompt + answer for prompt, answer in cases]
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": p}, {"role": "assistant", "content": a}] for p, a in cases]
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
        with torch.no_grad():
            padded = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
        scored = load_reward("model:run/model")(*zip(*cases, strict=True))
        assert padded.tolist() == pytest.approx(scored, abs=1e-4)
        return padded.view(-1, 3)

    held_out, training = scores(source.held_out), scores(source.training)
    assert held_out.mean().item() == pytest.approx(summary["after"]["score"], abs=1e-4)
    margin = (held_out[:, 0] - held_out[:, 2]).mean().item() * 2 / 3  # over a ranking's three pairs
    assert margin == pytest.approx(summary["after"]["margin"], abs=1e-4)
    assert abs(training.mean()) < 1e-3 * training.std()
    assert len(read_preferences(data).kept) == len(held_out) + len(training)
