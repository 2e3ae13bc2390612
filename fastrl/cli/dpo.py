"""fastrl dpo"""

from fastrl.cli.runs import run_on_file
from fastrl.train import DpoConfig, dpo


def run(args: list[str]) -> int:
    return run_on_file(DpoConfig, dpo, args)
