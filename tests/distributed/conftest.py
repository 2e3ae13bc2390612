import contextlib

import forked
import pytest
import tiny
from distributed import on_rank


class Pair:
    """Two real processes, joined by gloo."""

    def __init__(self, stack, folder, file):
        self.ranks = [stack.enter_context(forked.Process(folder)) for _ in range(2)]
        for rank, process in enumerate(self.ranks):
            process.send(on_rank.connect, rank, file)
        self.results()

    def results(self):
        return [process.result() for process in self.ranks]

    def run(self, function, *args):
        for process in self.ranks:
            process.send(function, *args)
        return self.results()

    def fastrl(self, line):
        return self.run(forked.fastrl, line)


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    home = forked.furnish(tmp_path_factory.mktemp("ranks"))
    tiny.save(home / "start", tie_word_embeddings=True)
    row = '{"prompt": "say %s", "chosen": "a good one", "rejected": "b"}\n'
    (home / "pairs.jsonl").write_text("".join(row % ("it " * i) for i in range(20)))
    return home


@pytest.fixture(scope="session")
def pair(home):
    """One launch for all the tests that leave it whole."""
    with contextlib.ExitStack() as stack:
        yield Pair(stack, home, home / "rendezvous")


@pytest.fixture
def doomed_pair(home, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Pair(stack, home, tmp_path_factory.mktemp("pair") / "rendezvous")
