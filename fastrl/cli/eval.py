"""fastrl eval"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastrl.cli.flags import parser_for
from fastrl.cli.isolation import isolating
from fastrl.train import EvalConfig, evaluate, load_config, probes

PROBE_COLUMNS = ("accuracy", "length", "truncated", *probes.FIGURES)


def run(args: list[str]) -> int:
    parser = parser_for(EvalConfig, "eval")
    short = load_config().max_tokens
    parser.epilog = (
        "Without --data, --env or --run, the held-out sums are used.\n"
        f"Unless there is an agent, --max-tokens is then {short}."
    )
    parser.add_argument("--json", action="store_true", default=False, help="Print the result as JSON.")
    flags = parser.flags(args)
    as_json = flags.pop("json")
    with isolating(config := EvalConfig(**flags)):
        result = evaluate(config, quiet=as_json)
    print(json.dumps(result) if as_json else _as_text(result if "before" in result else {"": result}))
    return 0


def _as_text(models: Mapping[str, Mapping[str, Any]]) -> str:
    names = dict.fromkeys(name for figures in models.values() for name in figures if name != "templates")
    rows = [[name, *(_number(figures.get(name), 4) for figures in models.values())] for name in names]
    text = _table(rows if len(models) == 1 else [["", *models], *rows], first_width=14)
    probed = [
        [f"{template} {when}", *(_number(figures.get(column), 3) for column in PROBE_COLUMNS)]
        for template in probes.TEMPLATES
        for when, result in models.items()
        if (figures := result.get("templates", {}).get(template))
    ]
    return f"{text}\n\n{_table([['template', *PROBE_COLUMNS], *probed])}" if probed else text


def _number(value: float | None, places: int) -> str:
    return "-" if value is None else str(round(value, places))


def _table(rows: Sequence[Sequence[str]], first_width: int = 0) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = max(widths[0], first_width)
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
