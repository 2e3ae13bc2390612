"""fastrl train"""

from fastrl.cli import runs
from fastrl.train import TrainConfig, load_config, train
from fastrl.train.config_files import QUICK_START, RECIPES, recipe_summary


def run(args: list[str]) -> int:
    recipes = f"Recipes: {', '.join(RECIPES)}. Without this, --data or --env, {QUICK_START} is run."
    parser = runs.run_parser(TrainConfig, "RECIPE | config.toml", recipes)
    parser.epilog = " ".join(f"{name}: {recipe_summary(name)}" for name in RECIPES)
    base, flags, resume = runs.parse(parser, args)
    if base is None and not {"data", "env"} & {*flags}:
        base = QUICK_START
    if base in RECIPES and base != QUICK_START:
        print(recipe_summary(str(base)))
    with runs.showing_notes():
        train(TrainConfig(**flags) if base is None else load_config(base, **flags), resume=resume)
    return 0
