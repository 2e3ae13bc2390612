import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file

from fastrl.cli import main
from fastrl.train import TrainConfig, analyse_updates, train

SHAPES = {
    "model.embed.weight": (50, 40),
    "model.layers.2.up.weight": (30, 70),
    "model.layers.10.bias": (900,),
}
TOLERANCES = [0, 1e-5, 1e-3]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


@pytest.fixture
def saved():
    """A start, and two updates of it: sparse, of many sizes, and in part the same."""
    start = {name: torch.randn(shape) * 0.02 for name, shape in SHAPES.items()}
    scales = {name: 1e-4 * (2 * torch.randn(shape)).exp() for name, shape in SHAPES.items()}
    models = {"start": start}
    for update, density in (("a", 0.3), ("b", 0.6)):
        steps = {name: x * torch.randn_like(x) * (torch.rand_like(x) < density) for name, x in scales.items()}
        models[update] = {name: start[name] + steps[name] for name in SHAPES}
    for name, tensors in models.items():
        save_file(tensors, name)
    return {name: flat(tensors) for name, tensors in models.items()}


def test_every_figure_matches_whole_vectors_in_float64(saved):
    result = analyse_updates({name: ("start", name) for name in "ab"}, TOLERANCES, top=0.05)
    sizes = {name: (saved[name].double() - saved["start"].double()).abs() for name in "ab"}
    for name, size in sizes.items():
        update, squares = result["updates"][name], size.square().sort(descending=True).values
        rounded = (saved[name].bfloat16().double() - saved["start"].bfloat16().double()).abs()
        assert (update["weights"], update["norm"]) == (5000, pytest.approx(size.norm().item()))
        assert update["sparsity"] == pytest.approx([(size <= t).double().mean().item() for t in TOLERANCES])
        assert update["bfloat16"] == pytest.approx(
            [(rounded <= t).double().mean().item() for t in TOLERANCES]
        )
        for share, count in (("1%", 50), ("10%", 500)):
            expected = (squares[:count].sum() / squares.sum()).item()
            assert update["concentration"][share] == pytest.approx(expected, rel=1e-5)
        assert [*update["layers"]] == ["embed", "layers.2", "layers.10"]
        last = update["layers"]["layers.10"]
        assert last["sparsity"][1] == pytest.approx((size[-900:] <= 1e-5).double().mean().item())

    body = analyse_updates({"a": ("start", "a")}, exclude="embed")
    assert body["updates"]["a"]["norm"] == pytest.approx(sizes["a"][2000:].norm().item())

    (overlap,) = result["overlaps"]
    for tolerance, found in zip(TOLERANCES, overlap["changed"], strict=True):
        a, b = (size > tolerance for size in sizes.values())
        assert found["jaccard"] == pytest.approx(((a & b).sum() / (a | b).sum()).item())
    a, b = ({*size.topk(250).indices.tolist()} for size in sizes.values())
    expected = {"jaccard": len(a & b) / len(a | b), "chance": 0.05 / 1.95}
    assert overlap["top"] == pytest.approx(expected, rel=0.01)
    independent = overlap["changed"][0]  # which weights move at all is drawn apart
    assert independent["jaccard"] == pytest.approx(independent["chance"], abs=0.02)


def test_no_change_is_all_sparse_and_overlaps_nothing(saved, capsys):
    result = analyse_updates({"none": ("a", "a"), "nor": ("b", "b")})
    assert set(result["updates"]["none"]["sparsity"]) == {1}
    assert result["overlaps"][0]["top"] == {"jaccard": None, "chance": None}
    assert main(["updates", "a", "a", "b", "b", "start", "a", "--tolerances", "0"]) == 0
    out = capsys.readouterr().out
    assert "update 3: start -> a" in out
    assert ["all", f"{(saved['a'] == saved['start']).double().mean():.1%}"] in map(str.split, out.split("\n"))


def test_shards_runs_and_checkpoints_read_as_the_same_weights(capsys):
    tiny.save("sharded", max_shard_size="20KB", tie_word_embeddings=True)
    settings = {"data": "data.jsonl", "reward": "toys.py:low", "max_tokens": 2, "eval_size": 0}
    train(
        TrainConfig(model="sharded", algorithm="ppo", steps=1, save_every=1, out="run", **settings),
        quiet=True,
    )
    ends = ["run", "run/model", "run/checkpoints/step-00000001.safetensors"]
    result = analyse_updates({end: ("sharded", end) for end in ends})
    first, *others = result["updates"].values()
    assert others == [first, first]
    assert first["weights"] == tiny.model(tie_word_embeddings=True).num_parameters()
    assert first["norm"] > 0
    assert result["skipped"] == ["fastrl_head.bias", "fastrl_head.weight"]
    assert main(["updates", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["updates"] == {"1": first}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("start ./missing", "does not exist"),
        ("start data.jsonl", "data.jsonl is not a readable safetensors file"),
        ("start .", "no model or finished run"),
        ("start other", "no tensor in common"),
        ("start turned", "embed.weight is [50, 40] in start, but [40, 50] in turned"),
        ("start broken", "embed.weight holds NaN"),
        ("start a --exclude embed layers", "leaves no tensor"),
        ("start a --top 0", "top must be"),
        ("start a --tolerances nan", "tolerances must be"),
    ],
)
def test_bad_input_is_named(saved, capsys, args, message):
    save_file({"x": torch.zeros(1)}, "other")
    save_file({"embed.weight": torch.zeros(40, 50)}, "turned")
    save_file({"embed.weight": torch.full((50, 40), torch.nan)}, Path("broken"))
    assert main(["updates", *args.split()]) == 1
    assert message in capsys.readouterr().err
