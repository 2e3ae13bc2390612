"""What a user looks for on the first day: their own data and algorithm, schedules, and any checkpoint."""

import collections
import math
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import fastrl.train as api
from fastrl.algorithms import ALGORITHMS
from fastrl.engine.native_core import NativeCore
from fastrl.train.loop import schedule

SMALL = {"max_tokens": 3, "prompts_per_step": 4, "group_size": 4, "steps": 4, "learning_rate": 0.01}
PAIR = '{"prompt": "%d", "completion": "a", "chosen": "a", "rejected": "b"}\n'


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.fixture
def config(fastrl, model):
    """The settings of the `train` fixture."""
    own = {"model": model, "data": "data.jsonl", "reward": "rewards.py:toy", "eval_size": 2, "out": "python"}
    return api.TrainConfig(**SMALL, **own)


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_a_schedule_falls_as_that_of_transformers_and_no_step_is_wasted(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    name = "constant_with_warmup" if kind == "constant" else kind
    (theirs,) = transformers.get_scheduler(name, optimizer, 3, 11).lr_lambdas
    ours = [*map(schedule(0.5, 11, 3, kind), range(11))]
    assert ours == pytest.approx([0.125, 0.25, 0.375, *(0.5 * theirs(step) for step in range(3, 11))])
    assert min(ours) > 0


def test_the_schedule_reaches_the_optimiser_and_survives_a_stop(train, read):
    flags = "--lr 0.02 --warmup-steps 1 --lr-schedule linear"
    train(f"{flags} --out whole")
    rates = [line["learning_rate"] for line in read("whole/metrics.jsonl")]
    assert rates == pytest.approx([0.01, 0.02, 0.02 * 2 / 3, 0.02 / 3])
    Path("fault").write_text("2 1 / 0")
    assert train(flags).status == 1
    train("--steps 1 --out constant")  # at 0.01
    assert weights("run/model") == weights("constant/model")
    Path("fault").unlink()
    train(f"{flags} --resume")
    assert weights("run/model") == weights("whole/model")


def test_rows_from_python_train_as_their_files_do_and_the_command_resumes_them(config, train, fastrl, read):
    held_out = [{"question": f"{i} + 2?", "answer": i + 2} for i in range(3)]
    rows = config.but(data=read("data.jsonl"), eval_data=held_out, eval_size=100, steps=2, save_every=2)
    assert api.train(rows, quiet=True)["after"]["problems"] == 3
    assert fastrl("train --out python --resume --steps 4").status == 0
    train("--eval-size 0")
    assert weights("python/model") == weights("run/model")
    assert fastrl("eval --run python --json").out.count('"problems": 3') == 2


def test_the_rows_of_a_task_are_kept_beside_the_config(config, fastrl, read):
    tasks = [{"data": iter(read("data.jsonl")), "lr": 0.02}, {"data": Path("data.jsonl")}]
    api.train(config.but(tasks=tasks, steps=1, save_every=1), quiet=True)
    whole = weights("python/model")
    Path("python/checkpoints/step-00000002.safetensors").unlink()
    assert "resuming after step 1" in fastrl("train --out python --resume").out
    assert [line["learning_rate"] for line in read("python/metrics.jsonl")] == [0.02, 0.01]
    assert weights("python/model") == whole
    assert "1 + 1?" not in Path("python/config.toml").read_text()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"lr": 1}, "'learning_rate'"),
        ({"reward": [len]}, "rewards="),
        ({"algorithm": ALGORITHMS["grpo"]}, "algorithm="),
    ],
)
def test_a_setting_in_the_wrong_place_is_sent_to_the_right_one(settings, advice):
    with pytest.raises(ValueError, match=advice):
        api.TrainConfig(**settings)


@pytest.mark.filterwarnings("default:fastrl")
def test_eval_data_is_checked_before_the_first_step(train):
    said = train("--eval-data data.jsonl --steps 0").err
    assert "10 of the prompts of eval_data are also trained on" in said
    assert "eval_size has no effect" in said
    Path("bare.jsonl").write_text('{"prompt": "a"}')
    assert train("--eval-data bare.jsonl --out other", "math").failed_with("'answer'", "bare.jsonl")


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_eval_data_and_export_of_a_run_on_a_file(fastrl, model, read, command):
    Path("pairs.jsonl").write_text("".join(PAIR % i for i in range(10)))
    Path("test.jsonl").write_text("".join(PAIR % i for i in range(10, 13)))
    line = f"{command} --model {model} --data pairs.jsonl --eval-data test.jsonl --lr 0.01 --lora-rank 2"
    assert fastrl(f"{line} --steps 2 --save-every 1 --out run").err == ""
    assert [read("run/summary.json")["data"][key] for key in ("train", "held_out")] == [10, 3]
    fastrl(f"{line} --steps 1 --out short")
    assert fastrl("export run --step 1 --out exported").err == ""
    assert weights("exported") == weights("short/model") != weights("run/model")


def test_an_algorithm_from_python_is_used_and_needed_to_resume(config, train, fastrl):
    api.train(config.but(save_every=4), algorithm=ALGORITHMS["grpo"], quiet=True)
    train("--algorithm grpo")
    train("--out default")
    assert weights("python/model") == weights("run/model") != weights("default/model")
    assert fastrl("train --out python --resume").failed_with("algorithm= in Python")


def test_callbacks_see_each_step_add_to_its_metrics_and_can_end_the_run(config, train, read):
    def note(metrics, episodes, learner):
        metrics["seen"] = [len(episodes), learner.updates]

    summary = api.train(
        config, callbacks=[lambda metrics: torch.tensor(metrics["step"]) == 2, len, note], quiet=True
    )
    assert [line["seen"] for line in read("python/metrics.jsonl")] == [[16, 1], [16, 2]]
    train("--steps 2")
    assert (summary["steps"], weights("python/model")) == (2, weights("run/model"))
    with pytest.raises(TypeError, match="callbacks must be a list"):
        api.train(config, callbacks=note)


def test_a_callback_that_cannot_be_called_is_refused_before_training(config):
    async def never_awaited(metrics):
        return True

    for callback in (lambda: None, lambda metrics, step: None, never_awaited):
        with pytest.raises(TypeError, match=f"callback {callback.__name__}"):
            api.train(config, callbacks=[callback])
    assert not Path("python").exists()
    seen = collections.deque()  # its methods have no signature
    api.train(config.but(steps=2), callbacks=[seen.append], quiet=True)
    assert [metrics["step"] for metrics in seen] == [1, 2]


def test_the_best_model_is_kept_through_a_resume(config, train):
    scores = iter([0.9, 0.2, 0.7, 0.7, 0.1])  # the first is the starting model's

    def toy(completion_ids):
        low = [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]
        return low if len(low) == 16 else [next(scores)] * len(low)

    config = config.but(eval_every=1, keep_best=True, save_every=1)
    api.train(config.but(steps=2), rewards=[toy], quiet=True)
    summary = api.train(config, rewards=[toy], resume=True, quiet=True)
    assert (summary["best_step"], summary["eval_best"], summary["eval_after"]) == (2, 0.7, 0.1)
    train("--steps 2")
    assert weights("python/best") == weights("run/model")


@pytest.mark.parametrize("flags", ["--algorithm ppo --kl-coef 0.1", "--lora-rank 2"])
def test_any_checkpoint_is_exported_and_evaluated(train, fastrl, flags):
    train(f"{flags} --save-every 1 --keep-checkpoints 4")
    train(f"{flags} --steps 1 --out short")
    assert fastrl("export run --step 1 --out first").err == fastrl("export run --out last").err == ""
    assert (weights("first"), weights("last")) == (weights("short/model"), weights("run/model"))
    early = fastrl("eval --run run --json --samples 4 --model run/checkpoints/step-00000001.safetensors")
    assert early == fastrl("eval --run short --json --samples 4")
    assert fastrl("export run --step 9 --out x").failed_with("only of 1, 2, 3, 4")
    assert fastrl("export short --out x").failed_with("no checkpoint", "--save-every")
    assert fastrl("export run --out first").failed_with("first exists")
    assert fastrl("export run --adapter --out x").failed_with("no adapter") == ("lora" not in flags)


@pytest.mark.parametrize("flags", ["--algorithm ppo", "--lora-rank 2"])
def test_a_finished_run_goes_on_from_its_weights_and_its_place_at_another_rate(train, fastrl, read, flags):
    train(f"{flags} --out whole")
    train(f"{flags} --steps 2")
    before = weights("run/model")
    said = fastrl("train --out run --resume --steps 3 --lr 0").out
    assert all(text in said for text in ("resuming after step 2", "starts afresh", "is now 0"))
    assert read("run/episodes.jsonl") == read("whole/episodes.jsonl")[: 3 * 16]  # with the same advantages
    assert weights("run/model") == before
    assert fastrl("train --out run --resume --steps 4 --lr 0.001").status == 0
    assert [line["learning_rate"] for line in read("run/metrics.jsonl")] == [0.01, 0.01, 0, 0.001]
    assert weights("run/model") != before


def test_precisions_and_the_first_lines(train, read):
    exact = train("--steps 1 --out exact").out
    assert all(text in exact for text in ("(cpu, float32, native engine in float32)", "kernels: ", "memory"))
    assert "training pass: native" in exact
    assert "(cpu, bfloat16," in train("--steps 1 --train-dtype bfloat16 --dtype float32 --out rough").out
    gaps = [read(f"{run}/metrics.jsonl")[0]["sampler_gap"] for run in ("exact", "rough")]
    assert gaps[0] < 1e-5 < gaps[1]
    train("--steps 1 --save-dtype bfloat16 --max-batch 3")
    halved, whole = (load_file(f"{run}/model/model.safetensors") for run in ("run", "exact"))
    assert {tensor.dtype for tensor in halved.values()} == {torch.bfloat16}
    torch.testing.assert_close({name: x.float() for name, x in halved.items()}, whole, rtol=2**-7, atol=1e-3)


def test_max_batch_lets_a_thousand_samples_decode_together(train, monkeypatch):
    sizes, step = [], NativeCore.step
    monkeypatch.setattr(NativeCore, "step", lambda core: sizes.append(len(draws := step(core))) or draws)
    train("--steps 1 --eval-size 0 --group-size 256 --max-batch 1024")
    assert (len(sizes), sizes[0]) == (3, 1024)


def test_a_model_that_is_not_native_says_why(fastrl):
    Path("pairs.jsonl").write_text("".join(PAIR % i for i in range(5)))
    said = fastrl(f"sft --model {tiny.save(Path('gpt2'), 'gpt2')} --data pairs.jsonl --steps 0").out
    assert "training pass: through transformers, as GPT2LMHeadModel is not" in said


def test_a_chat_template_and_its_variables_reach_the_prompts_and_the_saved_model(train, fastrl, read):
    Path("own.jinja").write_text("{{ mood }}!" + tiny.CHAT_TEMPLATE)
    assert train("--steps 1 --chat-template-file own.jinja --chat-template-kwargs mood=glad").err == ""
    fastrl("eval --model run/model --data data.jsonl --max-tokens 1 --out later.jsonl")
    for episode in [*read("run/episodes.jsonl"), *read("later.jsonl")]:
        assert tiny.tokenizer().decode(episode["token_ids"]).startswith("glad!<start>user")


def test_samples_are_shown_as_plain_text(train, read):
    lines = [line for line in train("--samples-every 4").out.split("\n") if line.startswith("  ")]
    prompt, best, worst = lines[-3:]
    group = [e for e in read("run/episodes.jsonl") if e["step"] == 4 and repr(e["prompt"]) in prompt]
    for line, choose in ((best, max), (worst, min)):
        reward = choose(e["reward"] for e in group)
        assert line in [f"  reward {reward:.3g}: {e['completion']!r}" for e in group if e["reward"] == reward]


def test_help_begins_with_the_common_flags(fastrl):
    text = fastrl("train --help").out
    common = text[text.index("common settings:") : text.index("data and rewards:")]
    assert all(f"  {flag} " in common for flag in ("--model", "--data", "--steps", "--learning-rate"))
    assert common.count("\n  --") < 20


def test_fsdp_without_torchrun_says_so(config):
    with pytest.warns(RuntimeWarning, match="fsdp has no effect.*torchrun"):
        api.train(config.but(fsdp=True, steps=0), quiet=True)


def test_a_teacher_is_distilled_with_no_reward(fastrl, model, read):
    Path("bare.jsonl").write_text("".join(f'{{"prompt": "{i}?"}}\n' for i in range(12)))
    teacher = tiny.save(Path("teacher"), seed=1)
    line = f"train --model {model} --data bare.jsonl --max-tokens 2 --group-size 4 --steps 8 --lr 0.01"
    line += " --eval-samples 32"
    assert fastrl(f"{line} --teacher {teacher} --out run").err == ""
    policy, theirs = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in (model, teacher))
    ratios = []
    for episode in read("run/episodes.jsonl")[:32]:
        start = episode["turns"][0]["start"]
        prompt, said = episode["token_ids"][:start], episode["token_ids"][start:]
        ratio = tiny.logprobs(policy, prompt, said) - tiny.logprobs(theirs, prompt, said)
        ratios += ratio[range(len(said)), said].tolist()
    first, *_, last = (line["teacher_kl"] for line in read("run/metrics.jsonl"))
    assert last < first == pytest.approx(sum(ratios) / len(ratios), abs=1e-4)
    summary = read("run/summary.json")
    assert summary["eval_before"] < summary["eval_after"] == math.exp(-summary["after"]["teacher_kl"])

    assert "resuming after step 8" in fastrl("train --out run --resume --steps 9").out
    tiny.save(teacher, seed=2)
    assert fastrl("train --out run --resume --steps 10").failed_with("teacher's weights", "have changed")

    words = tiny.tokenizer()
    words.add_tokens(["unheard"])
    words.save_pretrained(teacher)
    backwards = fastrl(f"{line} --model {teacher} --teacher {model} --out other")
    assert backwards.failed_with("vocabulary", "'unheard'")
