import json
import subprocess
import sys
import tracemalloc
from statistics import fmean

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from fastrl.cli import main
from fastrl.report import curves, logs
from fastrl.report.tokens import Pieces


def texts(run, index=0):
    return ["".join(run["pieces"][i][0] for i in part["pieces"]) for part in run["episodes"][index]["parts"]]


def sentencepiece():
    """As Llama 2's: it spells what it does not know in bytes, and drops the space that a text begins with."""
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁\ufffd"), min_size=1))
@example("a a 日本語 🙂 é")
def test_pieces_spell_the_text_and_split_no_character(tokenizer, text):
    for core, lead in ((tokenizer.backend_tokenizer, ""), (sentencepiece(), " ")):
        pieces, ids = Pieces(core), core.encode(text).ids
        found = [pieces.table[place] for place in pieces.of(ids)]
        assert "".join(piece for piece, _, _ in found) == lead + text
        assert [token for _, own, _ in found for token in own] == ids
        assert all(len(piece) == 1 for piece, own, _ in found if len(own) > 1)


def test_a_stray_byte_and_an_unknown_id_leave_their_neighbours_alone(tokenizer):
    pieces = Pieces(tokenizer.backend_tokenizer)
    ids = [tokenizer.encode("日")[0], *tokenizer.encode("x"), 99999, -100]
    assert [pieces.table[place][0] for place in pieces.of(ids)] == ["\ufffd", "x", "99999", "-100"]


def test_the_tokenizer_is_sought_in_the_run_and_then_in_its_model(make_run, episode, data, tokenizer):
    episodes = [episode("hi", "yo", completion="yo")]
    started = make_run("started", episodes=episodes, model="start")
    named = make_run("named", episodes=episodes, model=None, config=f"model = '{started / 'start'}'")
    assert texts(data(started)) == texts(data(named)) == ["hi", "yo"]

    bare = data(make_run("bare", episodes=episodes, model=None, config="model = 'scratch:2x64'"))
    assert texts(bare)[1] == "".join(map(str, tokenizer.encode("yo")))
    assert (bare["episodes"][0]["facts"], "shown as ids" in bare["notes"][0]) == (
        [["completion", "yo"]],
        True,
    )


def test_turns_get_their_own_figures_and_branches_their_place(make_run, episode, data):
    logged = episode("ab", "cd", "efg", "xyz", "!", advantages=[1, 2, 3, 4, 5], branches=[5])
    run = data(make_run(episodes=[logged]))
    parts = run["episodes"][0]["parts"]
    assert texts(run) == ["ab", "cd", "e", "fg", "xyz", "!"]
    assert [part["branch"] for part in parts] == [False, False, False, True, False, False]
    figures = [(part["reward"], part["logprobs"], part["advantages"]) for part in parts if part.get("action")]
    assert figures == [(0, [0, -0.125], [1, 2]), (0.25, [-0.25, -0.375, -0.5], [3, 4, 5])]


def test_damaged_lines_are_left_out_and_counted(make_run, episode, data, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LINE_BYTES", 5000)
    folder = make_run(episodes=[episode("a", "b"), {"step": 1, "turns": 3}, episode("a", "b" * 3000)])
    with open(folder / "episodes.jsonl", "a") as file:
        file.write(json.dumps(episode("c", "d", step=2)) + "\n" + json.dumps(episode("e", "f", step=2))[:-9])
    lines = [
        '\ufeff{"step": 1, "x": 2}',
        "",
        "[" * 4000,
        '{"step": 2, "x": NaN}',
        '{"step": 3, "x": 4}',
        '{"st',
    ]
    (folder / "metrics.jsonl").write_text("\r\n".join(lines), "utf-8")
    run = data(folder)
    assert (run["curves"]["x"]["x"], run["curves"]["x"]["y"], run["finished"]) == ([1, 3], [2, 4], False)
    assert [texts(run, i) for i in range(len(run["episodes"]))] == [["a", "b"], ["c", "d"]]
    assert [note.split()[0] for note in run["notes"]] == ["2", "3"]


def test_a_long_curve_is_the_means_of_equal_stretches(make_run, data, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 10)
    values = [step**2 for step in range(1, 76)]
    curve = data(make_run(metrics=[{"step": i + 1, "x": x} for i, x in enumerate(values)]))["curves"]["x"]
    assert curve["y"] == pytest.approx([fmean(values[i : i + 8]) for i in range(0, 75, 8)], rel=1e-5)
    assert (curve["x"][0], curve["x"][-1], curve["width"], curve["mean"]) == (4.5, 74, 8, fmean(values))


def test_evaluations_before_during_and_after_make_one_curve(make_run, data):
    metrics = [{"step": 1}, {"step": 2, "eval": 0.5}, {"step": 3}]
    summary = {"eval_before": 0.25, "eval_after": 0.75, "before": {"loss": 3}, "after": {"loss": 1}}
    found = data(make_run(metrics=metrics, summary=summary))["curves"]
    assert (found["eval"]["x"], found["eval"]["y"]) == ([0, 2, 3], [0.25, 0.5, 0.75])
    assert found["eval/loss"]["y"] == [3, 1]


def test_a_big_log_is_streamed_and_sampled(make_run, episode, data):
    plain = episode("a", "b", padding="x" * 2000)
    episodes = [
        plain | {"step": step, "reward": (i - 77) % 100} for step in range(1, 102) for i in range(100)
    ]
    episodes[150] = episode("a", step=2, reward=None, error="OSError: gone")
    folder = make_run(episodes=episodes)
    tracemalloc.start()
    run = data(folder, episodes=101)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (folder / "episodes.jsonl").stat().st_size / 5
    assert (len(run["episodes"]), run["episodesLogged"]) == (101, 10100)
    extremes = [(e["step"], e["reward"]) for e in run["episodes"] if e["reward"] in (0, 99)]
    assert extremes == [(step, reward) for step in (1, 26, 51, 76, 101) for reward in (99, 0)]
    assert [e["step"] for e in run["episodes"] if e["error"]] == [2]
    assert [len(data(folder, episodes=n)["episodes"]) for n in (0, 1)] == [0, 1]


def test_fewer_long_episodes_are_shown(make_run, episode, data):
    episodes = [episode("a", "b", step=1 + i // 4, padding="x" * 50_000) for i in range(40)]
    assert 2 <= len(data(make_run(episodes=episodes), episodes=50)["episodes"]) <= 10


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nowhere", "no run folder nowhere"),
        ("all", "give all/*"),
        ("all/run --out all/run/metrics.jsonl", "not an HTML file"),
        ("all/run --out all", "not an HTML file"),
        ("all/run --out all/run/config.toml/page.html", "cannot write"),
        ("all/run --episodes -1", "0 or more"),
        ("broken", "broken/config.toml"),
        ("newer", "format_version 2"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(make_run, tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(tmp_path)
    make_run("all/run"), make_run("broken", config="="), make_run("newer", summary={"format_version": 2})
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert main(["report", *line.split()]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert cause in error
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_it_needs_no_torch(make_run, episode, tmp_path):
    code = "import sys, fastrl.report as r; r.write_report('run'); assert 'torch' not in sys.modules"
    make_run(episodes=[episode("a", "b")])
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "report.html").exists()
