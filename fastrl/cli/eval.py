"""fastrl eval"""

import json

from fastrl.cli.flags import parser_for
from fastrl.train import EvalConfig, evaluate, load_config


def run(args: list[str]) -> int:
    parser = parser_for(EvalConfig, "eval")
    short = load_config().max_tokens
    parser.epilog = f"Without --data or --env, the held-out sums are used, and --max-tokens is {short}."
    parser.add_argument("--json", action="store_true", default=False, help="Print the result as JSON.")
    flags = parser.flags(args)
    as_json = flags.pop("json")
    result = evaluate(EvalConfig(**flags), quiet=as_json)
    print(
        json.dumps(result)
        if as_json
        else "\n".join(f"{name:16}{round(value, 4)}" for name, value in result.items())
    )
    return 0
