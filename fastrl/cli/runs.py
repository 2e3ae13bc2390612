"""What the commands that train have in common: a config file, --resume, and saying where the work is."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastrl.cli.flags import Parser, parser_for
from fastrl.config.files import read_config
from fastrl.config.run import RunSettings
from fastrl.run.folder import is_run


def run_parser(kind: type[RunSettings], base: str = "config.toml", more_help: str = "") -> Parser:
    parser = parser_for(kind, kind.command)
    parser.usage = f"%(prog)s [{base}] [options]"
    about = f"These settings replace the defaults, and flags override them. {more_help}"
    parser.add_argument("base", nargs="?", default=None, metavar=base, help=about)
    parser.add_argument("--resume", action="store_true", default=False, help="Continue the run in --out.")
    return parser


def parse(parser: Parser, args: list[str]) -> tuple[str | Path | None, dict[str, Any], bool]:
    """Returns the config that the flags override, those flags, and whether to resume."""
    flags = parser.flags(args)
    base, resume = flags.pop("base"), flags.pop("resume")
    if base is None and resume and "out" in flags and is_run(folder := Path(flags["out"]).expanduser()):
        base = folder / "config.toml"
    return base, flags, resume


@contextlib.contextmanager
def showing_notes() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):  # where the work so far is
            print(note, file=sys.stderr)
        raise


def run_on_file(kind: type[RunSettings], job: Callable[..., object], args: list[str]) -> int:
    parser = run_parser(kind)
    base, flags, resume = parse(parser, args)
    if base is None and "data" not in flags:
        parser.error("--data FILE is needed")
    if base is not None and not Path(base).is_file():
        raise FileNotFoundError(f"there is no config file {str(base)!r}")
    with showing_notes():
        job(kind(**flags) if base is None else read_config(kind, Path(base), flags), resume=resume)
    return 0
