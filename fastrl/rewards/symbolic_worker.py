"""The process behind `symbolic`: reads [gold, answer, timeout] lines and writes 1 or 0 for each."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import signal
import sys
import warnings
from typing import Any

MAX_MEMORY_BYTES = 2**31


def forbid_evaluation() -> None:
    """sympy hands to eval() any string that it gets in place of an expression.

    All of them pass through one function, which from here on takes only a numeral or a bare name (sympy's
    own modules need those). So no slip in the LaTeX parser can turn model text into a call.
    """
    from sympy.parsing import sympy_parser

    to_python = sympy_parser.stringify_expr

    def atoms_only(text: str, *args: Any, **kwargs: Any) -> str:
        if not re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|[A-Za-z]\w*", text.strip()):
            raise ValueError(f"refusing to evaluate {text!r}")
        return to_python(text, *args, **kwargs)

    sympy_parser.stringify_expr = atoms_only


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    logging.disable()
    warnings.simplefilter("ignore")
    # sympy imports these wherever it finds them, at a cost of seconds and gigabytes of address space.
    sys.modules.update(dict.fromkeys(["torch", "numpy", "scipy"]))  # type: ignore[arg-type]
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    import math_verify

    forbid_evaluation()

    @functools.lru_cache(maxsize=1024)
    def parse(formula: str) -> list[Any]:
        latex = math_verify.LatexExtractionConfig(boxed_match_priority=0)
        if re.search(
            r"(?<![A-Za-z\\])[A-Za-z]$", formula
        ):  # the library would drop the c of 2a + 3c as a unit
            as_written = dataclasses.replace(latex.normalization_config, units=False)
            latex = dataclasses.replace(latex, normalization_config=as_written)
        return math_verify.parse(f"\\boxed{{{formula}}}", [latex], "first_match", "first_match", None)

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        gold, answer, timeout_seconds = json.loads(line)
        # The kernel ends the process, so this needs neither the GIL nor a living parent. It counts processor
        # time, so a busy machine does not turn a right answer into a wrong one.
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        is_equal = math_verify.verify(parse(gold), parse(answer), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(is_equal), file=replies, flush=True)


if __name__ == "__main__":
    main()
