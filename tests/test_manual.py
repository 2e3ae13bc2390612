"""The manual's Python examples run, its flags exist, and its links lead somewhere."""

import json
import re
import sys
from pathlib import Path

import pytest
import tiny

from fastrl.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?```python\n(.*?)```", re.DOTALL)
REAL_MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\d+M-Instruct")


def examples(page):
    return [code for skipped, code in BLOCK.findall(page.read_text()) if not skipped]


def named(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=named)
def test_the_examples_run(page, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    for name in ("problems.jsonl", "test.jsonl"):
        Path(name).write_text(
            "".join(json.dumps({"question": f"{i}+1?", "answer": i + 1}) + "\n" for i in range(10))
        )
    namespace = {"__name__": "example"}
    for code in examples(page):
        exec(compile(REAL_MODEL.sub(str(model), code), named(page), "exec"), namespace)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_exist(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    known = {*re.findall(r"--[\w-]+", capsys.readouterr().out)}
    for page in PAGES:
        for line in re.findall(rf"fastrl {command} ([^`#\n]*)", page.read_text().replace("\\\n", "")):
            assert {*re.findall(r"(?<!\S)--[\w-]+", line)} <= known, f"{named(page)}: {line}"


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
