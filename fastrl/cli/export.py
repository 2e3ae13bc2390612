"""fastrl export"""

from fastrl.cli.flags import Parser
from fastrl.train import export


def run(args: list[str]) -> int:
    about = "Write the weights of a checkpoint as a model that transformers loads."
    parser = Parser("fastrl export", description=about, allow_abbrev=False)
    parser.add_argument("source", metavar="RUN | CHECKPOINT", help="A run folder stands for its newest one.")
    parser.add_argument("--out", required=True, help="The model is written to this new folder.")
    parser.add_argument("--step", type=int, metavar="N", help="Take the run's checkpoint of this step.")
    parser.add_argument("--adapter", action="store_true", help="Write a LoRA adapter alone, for peft.")
    parser.add_argument(
        "--save-dtype",
        choices=("auto", "float32", "bfloat16"),
        help="Store the weights in this precision. By default it is the run's.",
    )
    flags = parser.flags(args)
    print(f"{export(**flags)} is now a model in {flags['out']}")
    return 0
