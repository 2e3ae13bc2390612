"""fastrl report"""

from fastrl.cli.flags import Parser
from fastrl.report.page import EPISODES, write_report


def run(args: list[str]) -> int:
    parser = Parser(
        "fastrl report", description="Write one self-contained HTML page about some runs.", allow_abbrev=False
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run folder, finished or not.")
    parser.add_argument("--out", default="report.html", metavar="FILE", help="Default: %(default)s.")
    parser.add_argument(
        "--episodes",
        type=int,
        default=EPISODES,
        metavar="N",
        help="The most episodes to show of each run. Default: %(default)s.",
    )
    print(f"wrote {write_report(**parser.flags(args))}")
    return 0
