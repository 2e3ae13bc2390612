"""What `auto` means on a CPU, whichever CPU runs the test."""

import pytest
import tiny
import torch
from learner import batches
from safetensors.torch import load_file

from fastrl import Learner
from fastrl.learner import options
from fastrl.ops.backends import cpu

NARROW, WIDE = torch.bfloat16, torch.float32
CONFIGS_ENGINE = {"engine_options": {"dtype": "auto"}}


@pytest.fixture(autouse=True)
def faster(monkeypatch):
    monkeypatch.setattr(options, "LEAST_BFLOAT16_WIDTH", 1)
    monkeypatch.setattr(options, "TIMED_INSTRUCTIONS", (cpu.active.bfloat16_instructions(),))


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        (WIDE, CONFIGS_ENGINE, NARROW),
        (NARROW, {"lora_rank": 2}, NARROW),
        (WIDE, {"lora_rank": 2}, WIDE),
        (torch.float16, {"lora_rank": 2}, WIDE),
        (WIDE, {"engine_options": {"dtype": "float32"}}, WIDE),
        (WIDE, {"dtype": "float32", **CONFIGS_ENGINE}, WIDE),
    ],
)
def test_the_learner_its_engine_and_its_plan_agree(stored, given, expected, tmp_path):
    tiny.model().to(stored).save_pretrained(tmp_path)
    learner = Learner.from_pretrained(tmp_path, memory=1 << 30, **given)
    assert learner.dtype == learner.engine.dtype == expected
    assert learner.plan.kept_bytes
    ahead = options.Options(**given).plan(options.sizes_of(tmp_path), learner.device, 1 << 30)
    assert ahead == learner.plan


@pytest.mark.parametrize("change", [("LEAST_BFLOAT16_WIDTH", 512), ("TIMED_INSTRUCTIONS", ())])
def test_a_small_model_or_another_cpu_stays_in_float32(change, monkeypatch):
    monkeypatch.setattr(options, *change)
    assert Learner(tiny.model()).dtype == WIDE


def test_auto_leaves_the_frozen_part_of_a_model_exact():
    model = tiny.model()
    model.model.layers[0].requires_grad_(False)
    torch.testing.assert_close(Learner(model).model.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)


def test_transformers_still_runs_an_adapted_bfloat16_model():
    learner, ids = Learner(tiny.model().bfloat16(), lora_rank=2), torch.tensor(tiny.prompts(5))
    assert learner.dtype == NARROW
    assert torch.equal(learner.model(ids).logits, tiny.model().bfloat16()(ids).logits)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_the_reference_starts_with_no_divergence(family):
    learner, episodes = Learner(tiny.model(**tiny.FAMILIES[family]), dtype=NARROW), batches.episodes(1)
    assert torch.equal(learner.logprobs(episodes), learner.logprobs(episodes, reference=True))


@pytest.mark.filterwarnings("ignore:.*fallback")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("stored", [WIDE, torch.float16])
def test_a_checkpoint_knows_its_base_in_either_precision(kind, stored, tmp_path):
    """A run on a GPU is exported in float32, and release 0.2 loaded every base so."""
    tiny.model(kind).to(stored).save_pretrained(tmp_path)
    wide, narrow = (Learner.from_pretrained(tmp_path, lora_rank=2, dtype=x) for x in (WIDE, NARROW))
    assert wide.origin == narrow.origin
    assert {p.dtype for p in narrow.model.parameters() if p.dim() > 1 and not p.requires_grad} == {NARROW}
    episodes = batches.episodes(1)
    torch.testing.assert_close(narrow.logprobs(episodes), wide.logprobs(episodes), atol=0.1, rtol=0)


@pytest.mark.parametrize(("frozen", "saved"), [("model.embed_tokens", NARROW), ("lm_head", WIDE)])
def test_a_partly_frozen_model_is_saved_in_one_precision(frozen, saved, tmp_path):
    model = tiny.model()
    model.get_submodule(frozen).requires_grad_(False)
    Learner(model, dtype=NARROW).save(tmp_path, dtype=saved)
    assert {x.dtype for x in load_file(tmp_path / "model.safetensors").values()} == {saved}
