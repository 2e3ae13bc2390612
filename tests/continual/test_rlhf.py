import json
import tomllib
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fastrl.cli import main
from fastrl.demos.reviews import BLAME, PRAISE, review_prompts, reviews
from fastrl.rewards import RewardError, RewardModel
from fastrl.train import load_config, train
from fastrl.train.parts import Minimize
from fastrl.train.policy_update import PolicyUpdate
from fastrl.train.rollouts import HeldOutRewards

SMALL = {"sft_steps": 2, "sft_episodes": 2, "reward_pairs": 20, "steps": 3, "prompts_per_step": 4}
SMALL |= {"max_tokens": 4, "eval_size": 4, "eval_every": 0, "learning_rate": 1e-3, "out": "run"}
OWN = {"data": "data.jsonl", "sft_data": "data.jsonl"}


def test_the_reward_model_pays_and_the_classifier_scores(lines, monkeypatch):
    tokenizer, labels = tiny.tokenizer(), {0: "negative", 1: "positive"}
    tokenizer.chat_template = None
    judge = AutoModelForSequenceClassification.from_config(tiny.model(id2label=labels).config).eval()
    judge.score.weight.data.normal_(0, 0.3)
    for folder, saved in (("judge", judge), ("policy", tiny.model("gpt2"))):
        saved.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    seen, sample = [], HeldOutRewards.play
    monkeypatch.setattr(HeldOutRewards, "play", lambda *args: seen.append(sample(*args)) or seen[-1])
    summary = train(load_config("rlhf", model="policy", judge="classifier:judge", **SMALL), quiet=True)

    def positive(text):
        return judge(**tokenizer(text, return_tensors="pt")).logits.softmax(1)[0, 1].item()

    for episodes, key in ((seen[0], "eval_before"), (seen[-1], "eval_after")):
        scores = [positive(t.info["prompt"] + t.info["completion"]) for t in episodes]
        assert summary[key] == pytest.approx(sum(scores) / 4, abs=1e-5)
    pairs, episodes = lines("run/pairs.jsonl"), lines("run/episodes.jsonl")
    assert len(pairs) == 20
    assert all(positive(p["prompt"] + p["chosen"]) >= positive(p["prompt"] + p["rejected"]) for p in pairs)
    paid = RewardModel("run/reward/model")(*([e[key] for e in episodes] for key in ("prompt", "completion")))
    assert [e["reward"] for e in episodes] == pytest.approx(paid, abs=1e-5)
    assert len(set(paid)) > 1

    trained_on = {row["prompt"] for row in pairs + episodes + lines("run/reviews.jsonl")}
    assert not trained_on & {t.info["prompt"] for t in seen[0]}

    def logp(folder):
        model, total = AutoModelForCausalLM.from_pretrained(folder), 0.0
        for t in seen[-1]:
            prompt, answer = t.token_ids[: t.turns[0].start], t.token_ids[t.turns[0].start :]
            total += tiny.logprobs(model, prompt, answer)[torch.arange(len(answer)), answer].sum().item()
        return total / 4

    assert summary["after"]["kl"] == pytest.approx(logp("run/model") - logp("run/sft/model"), abs=1e-4)
    assert lines("run/metrics.jsonl")[-1]["kl_coef"] != load_config("rlhf").kl_coef


def test_a_stopped_chain_repeats_no_stage_and_no_question(model, lines, monkeypatch):
    asked = []

    def judge(prompt, a, b):
        if len(asked) == fail_at:
            raise RuntimeError("as planned")
        asked.append((prompt, a, b))
        return float(a < b)

    def run(out, resume=False):
        config = load_config("rlhf", model=model, **SMALL | OWN | {"out": out, "reward_pairs": 40})
        return train(config, judge=judge, resume=resume, quiet=True)

    fail_at = None
    whole = run("whole")
    assert whole["eval_metric"] == "win_rate"
    assert len(lines("whole/pairs.jsonl")) == 40  # more than there are prompts
    questions, fail_at = sorted(asked), 10
    asked.clear()
    with pytest.raises(RewardError):
        run("run")
    written, fail_at = Path("run/sft/model/model.safetensors").stat().st_mtime_ns, None
    with monkeypatch.context() as patch:
        updates = iter([PolicyUpdate.update] * 2 + [lambda *_: 1 / 0])
        patch.setattr(PolicyUpdate, "update", lambda *args: next(updates)(*args))
        with pytest.raises(ZeroDivisionError):
            run("run", resume=True)
    data = Path("data.jsonl").read_text()
    Path("data.jsonl").write_text(data.replace("7}", "8}"))
    with pytest.raises(ValueError, match=r"the examples in data\.jsonl have changed"):
        run("run", resume=True)
    Path("data.jsonl").write_text(data.replace("?", "!"))
    for _ in ("by its checksums", "by its pairs, as in a run of release 0.2.0"):
        with monkeypatch.context() as patch:
            patch.delattr("fastrl.train.setup.rl_loop")  # which finds it only if there is a checkpoint
            with pytest.raises(ValueError, match=r"the prompts in data\.jsonl have changed"):
                run("run", resume=True)
        Path("run/inputs.json").unlink(missing_ok=True)
    Path("data.jsonl").write_text(data)
    assert run("run", resume=True)["eval_after"] == whole["eval_after"]
    assert sorted(asked) == questions
    assert Path("run/sft/model/model.safetensors").stat().st_mtime_ns == written
    assert (
        Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()
    )


def test_a_stop_in_an_early_stage_says_how_to_resume_the_chain(model, monkeypatch):
    updates = iter([Minimize.update, lambda *_: 1 / 0])
    monkeypatch.setattr(Minimize, "update", lambda *args: next(updates)(*args))
    with pytest.raises(ZeroDivisionError) as stopped:
        train(load_config("rlhf", model=model, judge="toys.py:longer", **SMALL | OWN), quiet=True)
    assert stopped.value.__notes__[-1].endswith("run/sft/model. To go on: fastrl train --out run --resume")


def test_every_stage_has_the_settings_of_the_run(model):
    shared = {"weight_decay": 0.1, "max_grad_norm": 0.5, "train_dtype": "bfloat16", "lora_rank": 2, "seed": 3}
    settings = SMALL | OWN | shared | {"steps": 1, "system_prompt": "Be kind."}
    train(load_config("rlhf", model=model, judge="toys.py:longer", **settings), quiet=True)
    sft, reward = (tomllib.loads(Path(f"run/{name}/config.toml").read_text()) for name in ("sft", "reward"))
    assert all(sft[k] == reward[k] == x for k, x in shared.items())
    assert sft["system_prompt"] == "Be kind."


def test_the_command_can_leave_out_sft(model, capsys):
    flags = "--judge toys.py:longer --data data.jsonl --steps 1 --reward-pairs 8 --eval-size 2 --out run"
    args = ["train", "rlhf", "--model", str(model), *flags.split()]
    assert main(args) == 1
    assert "--sft-data, or set --sft-steps 0" in capsys.readouterr().err
    assert main([*args, "--reward", "math"]) == 1
    assert "give no env, tasks or reward" in capsys.readouterr().err
    assert main([*args, "--sft-steps", "0"]) == 0
    assert not Path("run/sft").exists()
    assert json.loads(Path("run/reward/summary.json").read_text())["steps"] == 1


def test_the_reviews_are_varied_and_take_sides_in_turn():
    texts = [row["completion"] for row in reviews(review_prompts(), 400, seed=0)]
    assert len(set(texts)) > 350
    for side, other in ((texts[::2], BLAME), (texts[1::2], PRAISE)):
        assert not any(verdict in text for text in side for verdict in other["verdict"].split("|"))
