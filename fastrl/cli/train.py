"""fastrl train"""

import sys
from pathlib import Path

from fastrl.cli.flags import parser_for
from fastrl.train import TrainConfig, load_config, train
from fastrl.train.config_files import QUICK_START, RECIPES, recipe_summary
from fastrl.train.run_folder import is_run


def run(args: list[str]) -> int:
    parser = parser_for(TrainConfig, "train")
    parser.usage = "%(prog)s [RECIPE | config.toml] [options]"
    parser.add_argument(
        "base",
        nargs="?",
        default=None,
        metavar="RECIPE | config.toml",
        help=f"Settings that replace the defaults; flags override them. Recipes: {', '.join(RECIPES)}. "
        f"Without this, --data or --env, {QUICK_START} is run.",
    )
    parser.add_argument("--resume", action="store_true", default=False, help="Continue the run in --out.")
    parser.epilog = " ".join(f"{name}: {recipe_summary(name)}" for name in RECIPES)
    flags = parser.flags(args)
    base, resume = flags.pop("base"), flags.pop("resume")

    if base is None and resume and "out" in flags and is_run(folder := Path(flags["out"]).expanduser()):
        base = folder / "config.toml"
    if base is None and not {"data", "env"} & {*flags}:
        base = QUICK_START
    try:
        train(TrainConfig(**flags) if base is None else load_config(base, **flags), resume=resume)
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):  # where the work so far is
            print(note, file=sys.stderr)
        raise
    return 0
