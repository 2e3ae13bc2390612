"""The manual's examples run, its flags exist, its links lead somewhere, and its table of features is true."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import tiny

import fastrl
from fastrl.cli import COMMANDS, main
from fastrl.learner.losses import supervised_loss
from fastrl.models import families
from fastrl.train import DpoConfig, RewardConfig, SftConfig, TrainConfig

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
REAL_MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\d+M-Instruct")
SMALL = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "eval_size": 2}


def blocks(page):
    """Only the tutorial's commands make the files that they need."""
    kinds = ("python", "toml", "sh") if page.name == "tutorial.md" else ("python",)
    found = BLOCK.findall(page.read_text())
    return [(kind, code) for skipped, kind, code in found if kind in kinds and not skipped]


def named(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture
def follow(model, tmp_path, monkeypatch):
    """Does what a page says, with a tiny model and one small step for each run. Returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
    rows = "".join(json.dumps({"question": f"{i}+1?", "answer": i + 1}) + "\n" for i in range(10))
    Path("problems.jsonl").write_text(rows)
    make = TrainConfig.__init__
    monkeypatch.setattr(
        TrainConfig, "__init__", lambda self, **given: make(self, **given | SMALL | {"model": str(model)})
    )

    def follow(page):
        variables = {"__name__": "example"}
        for kind, code in blocks(page):
            code = REAL_MODEL.sub(str(model), code).replace("step in range(30)", "step in range(2)")
            if file := re.match(r"# (\w+\.\w+)\n", code):
                Path(file[1]).write_text(code)
            elif kind == "sh":
                for line in code.splitlines():
                    assert main(shlex.split(line)[1:]) == 0, line
            else:
                exec(compile(code, named(page), "exec"), variables)
        return variables

    return follow


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=named)
def test_the_examples_run(page, follow):
    follow(page)


def test_the_family_that_the_manual_adds_is_right(follow, monkeypatch):
    describe = follow(DOCS / "how-to/add-a-family.md")["describe"]
    monkeypatch.setitem(families.FAMILIES, "GraniteForCausalLM", describe)
    scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
    model, (prompt,) = tiny.model("granite", logits_scaling=1.5, **scales), tiny.prompts(9)
    learner = fastrl.Learner(model, device="cpu")
    ((sample,),) = learner.engine.generate([prompt], fastrl.SamplingParams(max_tokens=5, ignore_eos=True))
    expected = tiny.logprobs(model, prompt, sample.token_ids)[range(5), sample.token_ids].tolist()
    assert (learner.engine.native, learner.why_not_native) == (True, None)
    assert sample.logprobs == pytest.approx(expected, abs=1e-4)
    assert learner.logprobs([sample])[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_the_flags_exist(capsys):
    anywhere = {"--shutdown-timeout"}  # torchrun's
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        anywhere |= (known := {*re.findall(r"--[\w-]+", capsys.readouterr().out)})
        for page in PAGES:
            for line in re.findall(rf"fastrl {command} ([^`#\n]*)", page.read_text().replace("\\\n", "")):
                assert {*re.findall(r"(?<!\S)--[\w-]+", line)} <= known, f"{named(page)}: {line}"
    for page in PAGES:
        if page.stem not in ("gpu", "performance"):  # which describe the scripts in bench/
            assert {*re.findall(r"`(--[\w-]+)", page.read_text())} <= anywhere, named(page)


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / file).exists(), file


def rows_under(heading):
    """{the names in a row's first cell: its other cells}, for one part of the table of features."""
    part = (DOCS / "compatibility.md").read_text().split(f"| **{heading}")[1].split("| **")[0]
    rows = [line.strip("| ").split(" | ") for line in part.splitlines()[1:] if line.startswith("|")]
    columns = ("LoRA", "torchrun", "FSDP2", "Ray", "Device")
    return {
        name: dict(zip(columns, cells, strict=True))
        for first, *cells in rows
        for name in re.findall(r"`(.+?)`", first)
    }


METHODS = {
    "train": (TrainConfig, {}),
    "train --env": (TrainConfig, {"env": "nim"}),
    "train --agent": (TrainConfig, {"agent": "agent.py:run"}),
    "train --teacher": (TrainConfig, {"teacher": "teacher"}),
    "train --judge": (TrainConfig, {"judge": "person"}),
    "train --algorithm sea": (TrainConfig, {"judge": "person", "algorithm": "sea"}),
    "train --algorithm mtpo": (TrainConfig, {"judge": "person", "algorithm": "mtpo"}),
    "train --reward-pairs": (TrainConfig, {"judge": "person", "reward_pairs": 8}),
    "train --tasks": (TrainConfig, {"tasks": ["nim"]}),
    **{kind.command: (kind, {"data": "rows.jsonl"}) for kind in (SftConfig, RewardConfig, DpoConfig)},
}


def test_the_table_says_which_methods_are_refused_a_feature():
    """tests/distributed and tests/cli/test_ray.py run those that are not."""

    def accepts(method, **feature):
        kind, settings = METHODS[method]
        try:
            kind(**settings, **feature)
        except ValueError:
            return "no"
        return "yes"

    assert rows_under("Methods") == {
        method: {
            "LoRA": accepts(method, lora_rank=2),
            **dict.fromkeys(("torchrun", "FSDP2"), accepts(method, fsdp=True)),
            "Ray": accepts(method, rollout_workers=1),
            "Device": "CPU, GPU" if accepts(method, device="cuda") == "yes" else "CPU",
        }
        for method in METHODS
    }


MODELS = rows_under("Native") | rows_under("Other")


def tiny_model(kind):
    return tiny.model(**tiny.FAMILIES.get(kind, {"kind": kind}))


def test_the_table_lists_every_native_family():
    assert {type(tiny_model(kind)).__name__ for kind in rows_under("Native")} == {*families.FAMILIES}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_each_model_of_the_table_takes_its_path_and_learns_with_lora(kind):
    row, native, params = MODELS[kind], kind in rows_under("Native"), fastrl.SamplingParams(n=2, max_tokens=3)
    if "int8" in row["Device"]:
        assert fastrl.Engine(tiny_model(kind), dtype="int8").generate(tiny.prompts(5), params)
    else:
        with pytest.raises(ValueError, match="int8"):
            fastrl.Engine(tiny_model(kind), dtype="int8")

    learner = fastrl.Learner(tiny_model(kind), lora_rank=2, learning_rate=1e-3, device="cpu")
    (group,) = learner.engine.generate(tiny.prompts(5), params)
    assert (learner.engine.native, not learner.why_not_native, row["LoRA"]) == (native, native, "yes")
    before = learner.forward_backward(group, supervised_loss)["loss"]
    learner.step()
    assert learner.evaluate(group, supervised_loss)["loss"] < before
