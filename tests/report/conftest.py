import json
import re

import pytest
import tiny

from fastrl.report import write_report


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def make_run(tmp_path, tokenizer):
    """A run folder with these lines in its logs."""

    def make(name="run", metrics=({"step": 1},), episodes=(), config="", summary=None, model="model"):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        (folder / "config.toml").write_text(f"format_version = 1\n{config}", "utf-8")
        for log, records in (("metrics", metrics), ("episodes", episodes)):
            (folder / f"{log}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        if summary:
            (folder / "summary.json").write_text(json.dumps(summary))
        if model:
            (folder / model).mkdir()
            tokenizer.backend_tokenizer.save(str(folder / model / "tokenizer.json"))
        return folder

    return make


@pytest.fixture
def episode(tokenizer):
    """A logged episode of these texts: an observation, an action, an observation ..."""

    def make(*texts, step=1, reward=1.0, **more):
        ids, turns, logprobs = [], [], []
        for index, text in enumerate(texts):
            own = tokenizer.encode(text)
            if index % 2:
                turns.append({"start": len(ids), "end": len(ids) + len(own), "reward": len(turns) / 4})
                logprobs += [-(len(logprobs) + i) / 8 for i in range(len(own))]
            ids += own
        head = {"step": step, "group": 0, "reward": reward, "terminated": True}
        return head | more | {"token_ids": ids, "turns": turns, "logprobs": logprobs}

    return make


@pytest.fixture
def data(tmp_path):
    """What the page holds about a run."""

    def read(folder, **options):
        page = write_report(folder, tmp_path / "page.html", **options).read_text("utf-8")
        (run,) = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["runs"]
        return run | {"curves": dict(run["curves"])}

    return read
