"""fastrl train"""

from pathlib import Path

from fastrl.cli.flags import parser_for
from fastrl.train import TrainConfig, load_config, train
from fastrl.train.config_files import QUICK_START, RECIPES


def run(args: list[str]) -> int:
    parser = parser_for(TrainConfig, "train")
    parser.usage = "%(prog)s [RECIPE | config.toml] [options]"
    parser.add_argument(
        "base",
        nargs="?",
        default=None,
        metavar="RECIPE | config.toml",
        help=f"Settings that replace the defaults; flags override them. Recipes: {', '.join(RECIPES)}. "
        f"With neither this nor --data, {QUICK_START} is run.",
    )
    parser.add_argument("--resume", action="store_true", default=False, help="Continue the run in --out.")
    flags = vars(parser.parse_args(args))
    base, resume = flags.pop("base"), flags.pop("resume")

    if base is None and resume and "out" in flags and (stored := Path(flags["out"], "config.toml")).is_file():
        base = stored
    if base is None and "data" not in flags:
        base = QUICK_START
    train(TrainConfig(**flags) if base is None else load_config(base, **flags), resume=resume)
    return 0
