from pathlib import Path


def pytest_addoption(parser):
    add = parser.getgroup("fastrl").addoption
    add("--out", type=Path, help="merge each case's result into this file")
    add("--results", type=Path, help="run nothing: hold this file's results to the targets")
    add("--rounds", type=int, help="turns for every contender, however slow")
    add("--smoke", action="store_true", help="tiny shapes; checks agreement, and no target")
