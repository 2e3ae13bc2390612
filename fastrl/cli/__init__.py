"""The `fastrl` command. Each subcommand is a module with a `run(args)`, imported only when it is used."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from fastrl import __version__

COMMANDS = {
    "train": "improve a model by reinforcement learning",
    "plan": "show how a run would use a device's memory, and whether it fits",
    "eval": "measure accuracy, pass@k and lengths",
    "serve": "serve a model to OpenAI's clients",
    "sft": "fine-tune a model on demonstrations",
    "reward": "train a reward model on preferences",
    "dpo": "train a model on preferences directly",
    "data": "show how a data file is read and tokenised",
    "export": "write the weights of a checkpoint as a model",
    "report": "write an HTML page about some runs",
    "updates": "measure how sparse weight updates are, and how they overlap",
    "bench": "time fastrl against its peers and the machine's limits",
    "doctor": "show which kernels run here, and check them",
}
USAGE = "\n".join(
    [
        "usage: fastrl COMMAND [--help] ...\n",
        *(f"  {name:8}{purpose}" for name, purpose in COMMANDS.items()),
    ]
)


def main(args: Sequence[str] | None = None) -> int:
    command, *rest = list(sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"fastrl {__version__}" if command == "--version" else USAGE)
        return 0
    if command not in COMMANDS:
        print(f"fastrl: there is no command {command!r}\n\n{USAGE}", file=sys.stderr)
        return 2

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return int(importlib.import_module(f"fastrl.cli.{command}").run(rest))
    except KeyboardInterrupt:
        print("fastrl: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("FASTRL_TRACEBACK") or not _is_expected(error):
            raise
        print(f"fastrl: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1


def _is_expected(error: Exception) -> bool:
    """Tells whether it is about the input or the machine. Any other is our fault, and keeps its trace."""
    from torch import OutOfMemoryError

    from fastrl.rewards import RewardError

    usual = (ValueError, OSError, ImportError, MemoryError, FloatingPointError)
    return isinstance(error, (*usual, OutOfMemoryError, RewardError))
