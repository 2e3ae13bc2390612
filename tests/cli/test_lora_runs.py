from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

LORA = "--lora-rank 2 --lora-alpha 8 --kl-coef 0.1"


@pytest.mark.filterwarnings("ignore:fastrl. using the slower")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_engine_follows_the_adapter_and_peft_loads_it(train, read, kind):
    peft = pytest.importorskip("peft")
    base = tiny.save(Path("base"), kind)
    result = train(f"{LORA} --model base --activation-checkpointing")
    assert result.status == 0, result.err
    assert ("native engine" in result.out) == (kind == "llama")
    metrics = read("run/metrics.jsonl")
    assert max(step["sampler_gap"] for step in metrics) < 1e-4
    assert metrics[0]["kl"] < 1e-9  # the engine and the reference round otherwise
    assert metrics[-1]["kl"] > 1e-3

    ids, load = torch.tensor(tiny.prompts(9)), AutoModelForCausalLM.from_pretrained
    merged = load("run/model")(ids).logits
    adapted = peft.PeftModel.from_pretrained(load(base), "run/adapter")
    torch.testing.assert_close(adapted(ids).logits, merged, rtol=0, atol=1e-4)
    assert (merged - load(base)(ids).logits).abs().max() > 0.01

    assert train(f"{LORA} --model run/adapter --out further --steps 1").status == 0
    further = peft.PeftModel.from_pretrained(load(base), "further/adapter")(ids).logits
    torch.testing.assert_close(further, load("further/model")(ids).logits, rtol=0, atol=1e-4)
    assert 0 < (further - merged).norm() < (further - load(base)(ids).logits).norm()


def test_a_checkpoint_holds_only_the_adapter_and_resumes_exactly(train):
    assert train(f"{LORA} --out whole").status == 0
    assert train(f"{LORA} --steps 2 --save-every 2").status == 0
    assert all(".lora_" in name for name in load_file("run/checkpoints/step-00000002.safetensors"))
    assert train(f"{LORA} --resume --activation-checkpointing").status == 0
    for file in ("model/model.safetensors", "adapter/adapter_model.safetensors", "episodes.jsonl"):
        assert Path("run", file).read_bytes() == Path("whole", file).read_bytes()


@pytest.mark.parametrize("flags", ["--lora-rank 2", "--kl-coef 0.1"])
def test_weights_that_the_checkpoint_lacks_must_not_have_changed(train, flags):
    flags += " --model base --save-every 1 --resume"
    tiny.save(Path("base"))
    assert train(f"{flags} --steps 1").status == 0
    tiny.save(Path("base"), seed=1)
    assert train(flags).failed_with("the weights in base, which have changed")
    tiny.save(Path("base"))
    assert train(f"{flags} --steps 2").status == 0


def test_an_early_stop_saves_the_adapter_and_a_failed_save_leaves_it(train, monkeypatch):
    def adapter(run):
        return {file.name: file.read_bytes() for file in Path(run, "adapter").iterdir()}

    def full_disk(*_, **__):
        raise OSError("no room")

    assert train(f"{LORA} --steps 1 --out short").status == 0
    Path("fault").write_text("2 1 / 0")
    assert train(LORA).status == 1
    assert adapter("run") == adapter("short")
    Path("fault").unlink()
    monkeypatch.setattr("fastrl.models.lora.json", SimpleNamespace(dumps=full_disk))  # its second file
    assert "cannot write run/adapter: no room" in train(f"{LORA} --resume").err
    assert adapter("run") == adapter("short")


def test_bad_targets_leave_nothing_behind(train):
    assert train("--lora-targets q_proj").failed_with("needs a lora_rank")
    assert train("--lora-rank 2 --lora-targets query").failed_with("'query'", "q_proj")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("command", "row"), [("sft", '"completion": "yes"'), ("dpo", '"chosen": "yes", "rejected": "no"')]
)
def test_offline_training_moves_only_the_chosen_layers(fastrl, model, command, row):
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "{i}?", {row}}}\n' for i in range(8)))
    flags = "--lora-rank 2 --lora-targets v_proj --steps 2 --eval-size 2 --learning-rate 0.01 --out run"
    result = fastrl(f"{command} --model {model} --data rows.jsonl {flags}")
    assert result.status == 0, result.err
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (model, "run/model"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) != ("v_proj" in name) for name in before)
    assert len(load_file("run/adapter/adapter_model.safetensors")) == 4
