import math
import random

import pytest

from fastrl.envs.tools import Search, Toolbox, by_name


def test_ranking_follows_the_formula(call):
    rng = random.Random(0)
    words = [f"w{i}" for i in range(30)]
    documents = [rng.choices(words, range(1, 31), k=rng.randint(1, 40)) for _ in range(60)]
    mean = sum(map(len, documents)) / 60

    def score(document, query):
        total = 0
        for word in query:
            n, f = sum(word in other for other in documents), document.count(word)
            total += math.log(61 / (n + 0.5)) * f * 2.5 / (f + 1.5 * (0.25 + 0.75 * len(document) / mean))
        return total

    box = Toolbox([Search(map(" ".join, documents), k=5)])
    for query in (rng.sample(words, 3) for _ in range(10)):
        found = call(box, "search", query=", ".join(query).upper()).content.splitlines()
        best = sorted((score(document, query) for document in documents), reverse=True)[:5]
        assert [score(line.split()[1:], query) for line in found] == pytest.approx(best)
    assert call(box, "search", query="absent").content == "No results."


def test_a_folder_of_files_as_people_save_them(tmp_path, call):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.md").write_bytes("\ufeffCafé\r\nopens".encode())
    (tmp_path / "b.txt").write_text("filler " * 500 + "needle", encoding="utf-16")
    (tmp_path / "c.csv").write_text("id;Title;Text\n7;Oslo;A fjord city\n")
    (tmp_path / "d.jsonl").write_text('{"q": "Capital?", "a": "東京です"}\n', encoding="utf-8")
    (tmp_path / ".hidden.txt").write_text("hidden")
    (tmp_path / "e.png").write_bytes(b"\x89PNG\xff hidden")
    box = Toolbox(by_name(f"search:{tmp_path}"))
    found = {
        q: call(box, "search", query=q).content for q in ["cafe\u0301", "needle", "oslo", "東京", "hidden"]
    }
    passage = found.pop("needle")
    assert passage.startswith("[1] b.txt: filler")
    assert passage.endswith("needle")
    assert len(passage) < 620
    expected = ["[1] sub/a.md: Café opens", "[1] Oslo: A fjord city", "[1] Capital? 東京です", "No results."]
    assert list(found.values()) == expected


def test_no_corpus(tmp_path):
    for corpus, message in [(tmp_path / "x", "no file or folder"), (tmp_path, "no text"), ([1], "a string")]:
        with pytest.raises(ValueError, match=message):
            Search(corpus)
