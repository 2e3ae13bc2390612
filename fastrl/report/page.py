"""Puts the runs, the style and the scripts into one file."""

import base64
import hashlib
import json
import os
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastrl import __version__
from fastrl.report.runs import check_run, read_run

ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("common.js", "chart.js", "curves.js", "tables.js", "transcript.js", "episodes.js", "main.js")
EPISODES = 1000

PathLike = str | os.PathLike[str]


def write_report(
    runs: PathLike | Iterable[PathLike], out: PathLike = "report.html", *, episodes: int = EPISODES
) -> Path:
    """Writes the page about one run folder or several, with at most `episodes` of each. Returns its path."""
    given = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    out = Path(out).expanduser()
    if not given:
        raise ValueError("a report needs at least one run folder")
    if episodes < 0:
        raise ValueError(f"episodes must be 0 or more, not {episodes}")
    if out.exists() and not (out.is_file() and (out.suffix in (".html", ".htm") or not out.stat().st_size)):
        raise FileExistsError(f"{out} exists and is not an HTML file: choose another --out")
    for folder in given:
        check_run(folder)
    folders = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in given))
    named = zip(_names(folders), folders, strict=True)
    data = {"version": __version__, "runs": [{"name": n, **read_run(f, episodes)} for n, f in named]}
    _write(out, _page(json.dumps(data, separators=(",", ":"), allow_nan=False)))
    return out


def _names(folders: Sequence[Path]) -> list[str]:
    """Names runs by the ends of their paths, just long enough to tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _page(data: str) -> str:
    style = (ASSETS / "style.css").read_text("utf-8")
    script = "\n".join((ASSETS / name).read_text("utf-8") for name in SCRIPTS)
    return string.Template((ASSETS / "page.html").read_text("utf-8")).substitute(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        data=data.replace("<", "\\u003c"),  # so that no text can end the element that holds it
    )


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _write(out: Path, text: str) -> None:
    """Writes under another name first, as a browser may be reloading it."""
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, "utf-8")
            draft.replace(out)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"cannot write {out}: {cause}") from None
