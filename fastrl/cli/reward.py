"""fastrl reward"""

from fastrl.cli.runs import run_on_file
from fastrl.train import RewardConfig, reward


def run(args: list[str]) -> int:
    return run_on_file(RewardConfig, reward, args)
