"""The process behind `symbolic`: reads [gold, answer, timeout] lines and writes 1 or 0 for each."""

import contextlib
import faulthandler
import functools
import json
import logging
import os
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
        latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
        return math_verify.parse(f"\\boxed{{{formula}}}", latex, "first_match", "first_match", None)

    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            gold, answer, timeout_seconds = json.loads(line)
            # This watchdog needs neither the GIL nor a living parent, so no computation outlasts it.
            faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=nowhere)
            is_equal = math_verify.verify(parse(gold), parse(answer), timeout_seconds=None)
            faulthandler.cancel_dump_traceback_later()
            print(int(is_equal), file=replies, flush=True)


if __name__ == "__main__":
    main()
