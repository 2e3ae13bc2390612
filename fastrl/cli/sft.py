"""fastrl sft"""

from fastrl.cli.runs import run_on_file
from fastrl.train import SftConfig, sft


def run(args: list[str]) -> int:
    return run_on_file(SftConfig, sft, args)
