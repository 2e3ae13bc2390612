"""Two ranks, with copies or with shards, end where one process does."""

import contextlib

import forked
import numpy as np
import pytest
import tiny
from learner import batches, ranks

from fastrl import Learner
from fastrl.parallel import shard_files

TIED = {"tie_word_embeddings": True}
CASES = {
    "in full": (TIED, {}),
    "split, recomputed": ({}, {"split_batches": True, "activation_checkpointing": True, "reference": True}),
    "LoRA": (TIED, {"lora_rank": 1}),
    "not native": ({"kind": "gemma2"}, {"split_batches": True}),
    "bfloat16": (TIED, {"dtype": "bfloat16"}),
    "LoRA in bfloat16": ({}, {"dtype": "bfloat16", "lora_rank": 2, "activation_checkpointing": True}),
}
both = pytest.mark.parametrize("fsdp", [False, True], ids=["copies", "shards"])


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(forked.Process(folder)) for _ in range(2)]
        for rank, process in enumerate(processes):
            process.send(forked.connect, rank, folder / "rendezvous")
        for process in processes:
            process.result()
        yield lambda *call: [process.result() for process in [process.send(*call) for process in processes]]


def assert_same_state(first, second, expected, tolerance=1e-3):
    assert first.keys() == expected.keys()
    scale = max(abs(x).max() for name, x in expected.items() if name.startswith("exp_avg/"))
    for name, tensor in expected.items():
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
        if not name.startswith("weight"):  # Adam moves a weight fully for a gradient that is all rounding
            np.testing.assert_allclose(first[name], tensor, atol=tolerance * scale, rtol=0, err_msg=name)


@both
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:fastrl. using the slower")
def test_two_ranks_step_as_one(on_two, case, fsdp):
    model, options = CASES[case]
    metrics, state, logp, parameters = ranks.steps(model, options)
    first, second = on_two(ranks.steps, model, options | {"fsdp": fsdp})
    tolerance = 5e-2 if "dtype" in options else 1e-3
    assert first[0] == second[0] == [forked.alike(step, tolerance) for step in metrics]
    assert metrics[0]["grad_norm"] > 0.01  # so it was clipped
    assert_same_state(first[1], second[1], state, tolerance)
    sampled, learnt, reference = first[2]
    np.testing.assert_allclose(sampled, learnt, atol=tolerance)
    if "dtype" not in options:
        np.testing.assert_allclose(first[2], logp, atol=tolerance)
        assert abs(learnt - reference).max() > 3 * tolerance
    assert first[3] / parameters == pytest.approx(0.5 if fsdp else 1, abs=0.02)


def test_sharded_ranks_stay_in_step_while_one_shares_its_prompts(on_two):
    metrics, state = ranks.shared_prompts({})
    first, second = on_two(ranks.shared_prompts, {"fsdp": True})
    assert first[0] == forked.alike(metrics, 1e-3)
    assert first[0]["trained_tokens"] == metrics["trained_tokens"]
    assert_same_state(first[1], second[1], state)


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("llama", {"lora_rank": 2}), ("bert", {})])
def test_a_sharded_reward_model_steps_as_one_process(on_two, kind, options):
    metrics, state = ranks.reward_steps(kind, options)
    first, second = on_two(ranks.reward_steps, kind, options | {"fsdp": True})
    assert first[0] == forked.alike(metrics, 1e-3)
    assert_same_state(first[1], second[1], state, 1e-2)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_what_shards_save_loads_in_one_process(on_two, options, tmp_path):
    (checksums, state, logp), _ = on_two(ranks.saves, tmp_path, options | {"fsdp": True})
    assert checksums == shard_files.checksums(tmp_path / "shards")
    assert (tmp_path / "saved/adapter_model.safetensors").exists() == bool(options)
    resumed = Learner(tiny.model(**TIED), **options)
    resumed.load_shards(tmp_path / "shards")
    assert_same_state({name: x.numpy() for name, x in resumed.state_dict().items()}, state, state, 0)
    merged = Learner.from_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(merged.logprobs(batches.episodes()), logp, atol=1e-4)


@both
def test_an_error_on_one_rank_reaches_both_and_leaves_them_in_step(on_two, fsdp):
    first, second = on_two(ranks.fails_on_rank_1, {"fsdp": fsdp})
    assert first[:2] == second[:2] == (["Rank 1 stopped the run."], 0.0)
    expected = Learner(tiny.model()).logprobs(batches.episodes(1))  # rank 0's weights
    np.testing.assert_allclose(second[2], expected, atol=1e-5)


def test_the_example_loop_needs_only_its_data_split(on_two, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    alone = ranks.own_loop(model := tiny.save(tmp_path / "start"))
    assert alone[1]["grad_norm"] > 0
    assert (tmp_path / "runs/own-loop/model.safetensors").is_file()
    assert on_two(ranks.own_loop, model) == [[forked.alike(step, 1e-3) for step in alone]] * 2
