"""fastrl train"""

import os

from fastrl.cli import runs
from fastrl.cli.isolation import isolating
from fastrl.config.files import DEFAULT_RECIPE, RECIPES, recipe_summary
from fastrl.train import TrainConfig, load_config, train


def run(args: list[str]) -> int:
    recipes = (
        f"Recipes: {', '.join(RECIPES)}. Without this, --data, --env or --agent, {DEFAULT_RECIPE} is run."
    )
    parser = runs.run_parser(TrainConfig, "RECIPE | config.toml", recipes)
    parser.epilog = "\n".join(f"{name:14}{recipe_summary(name)}" for name in RECIPES)
    base, flags, resume = runs.parse(parser, args)
    if base is None and not {"data", "env", "agent"} & {*flags}:
        base = DEFAULT_RECIPE
    if base in RECIPES and base != DEFAULT_RECIPE and os.environ.get("RANK", "0") == "0":
        print(recipe_summary(str(base)))
    config = TrainConfig(**flags) if base is None else load_config(base, **flags)
    with runs.showing_notes(), isolating(config):
        train(config, resume=resume)
    return 0
