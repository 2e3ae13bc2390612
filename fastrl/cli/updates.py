"""fastrl updates"""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastrl.cli.flags import Parser
from fastrl.config.files import read_run_config
from fastrl.methods.continual.tables import table
from fastrl.methods.continual.updates import SHARES, TOLERANCES
from fastrl.run.folder import is_run, stage_folder, starting_model
from fastrl.train import analyse_updates


def run(args: list[str]) -> int:
    parser = Parser(
        "fastrl updates",
        usage="%(prog)s RUN | BEFORE AFTER [BEFORE AFTER ...] [options]",
        description="Measure how sparse the updates between checkpoints are, and how much they overlap.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="RUN | BEFORE AFTER",
        help="A run folder, for the update of each of its stages; or pairs, each of two "
        "models, run folders or checkpoint files.",
    )
    parser.add_argument(
        "--tolerances",
        nargs="+",
        type=float,
        default=TOLERANCES,
        metavar="X",
        help=f"A weight that moves no further is unchanged. Default: {' '.join(map(str, TOLERANCES))}.",
    )
    parser.add_argument(
        "--top",
        type=float,
        default=0.1,
        metavar="X",
        help="The share of the weights in the equal-sized masks. Default: 0.1.",
    )
    parser.add_argument(
        "--exclude", nargs="+", default=(), metavar="TEXT", help="Skip tensors whose names hold any of these."
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    flags = parser.flags(args)
    sources = flags["sources"]
    if len(sources) == 1 and is_run(folder := Path(sources[0]).expanduser()):
        pairs = _stages_of(folder)
    elif len(sources) % 2:
        parser.error("give one run folder, or a BEFORE and an AFTER for each update")
    else:
        pairs = list(zip(sources[::2], sources[1::2], strict=True))
    updates = {str(number): pair for number, pair in enumerate(pairs, 1)}
    result = analyse_updates(updates, flags["tolerances"], flags["top"], flags["exclude"])
    print(json.dumps(result) if flags["json"] else "\n\n".join(_sections(result, updates)))
    return 0


def _stages_of(folder: Path) -> list[tuple[str, str]]:
    """Takes any kind of run. Supervised steps before RL are no part of its update."""
    start = starting_model(folder, read_run_config(folder).model)
    stages = itertools.takewhile(Path.is_dir, (folder / stage_folder(i) for i in itertools.count()))
    return list(itertools.pairwise(map(str, [start, *([*stages] or [folder])])))


def _sections(result: Mapping[str, Any], updates: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    tolerances = [f"{tolerance:g}" for tolerance in result["tolerances"]]
    for name, update in result["updates"].items():
        rows = {"all": update["sparsity"], "all, as bfloat16": update["bfloat16"]}
        rows |= {layer: figures["sparsity"] for layer, figures in update["layers"].items()}
        heading = f"update {name}: {' -> '.join(updates[name])}"
        heading += f"\n{update['weights']:,} weights, norm {update['norm']:.3g}"
        for share in (f"{share:.0%}" for share in SHARES if update["norm"]):
            heading += f"\nthe largest {share} hold {update['concentration'][share]:.1%} of the squared norm"
        lines = ([label, *(f"{x:.1%}" for x in row)] for label, row in rows.items())
        yield f"{heading}\n{table([['unchanged, to within', *tolerances], *lines])}"
    if result["overlaps"]:
        headings = ["Jaccard (chance)", f"top {100 * result['top']:g}%", *(f"> {x}" for x in tolerances)]
        lines = (
            [" and ".join(pair["between"]), *map(_beside_chance, [pair["top"], *pair["changed"]])]
            for pair in result["overlaps"]
        )
        yield table([headings, *lines])
    if skipped := result["skipped"]:
        yield f"excluded, or not in every checkpoint: {len(skipped)} tensors, such as {skipped[0]}"


def _beside_chance(overlap: Mapping[str, float | None]) -> str:
    return "-" if overlap["jaccard"] is None else "{jaccard:.2f} ({chance:.2f})".format_map(overlap)
