"""Each algorithm is a way to turn rewards into advantages, and some settings of the loss."""

import difflib

from fastrl.algorithms import (
    cispo,
    dapo,
    distill,
    dppo,
    dr_grpo,
    gdpo,
    grpo,
    gspo,
    mtpo,
    ppo,
    rebn,
    reinforce,
    reinforce_pp,
    rloo,
    sapo,
    turn_ppo,
)
from fastrl.algorithms.base import Algorithm, Estimate, group_stats, whiten
from fastrl.algorithms.experience import Experience
from fastrl.user_code.importing import import_object, is_import_path

__all__ = ["ALGORITHMS", "Algorithm", "Estimate", "Experience", "group_stats", "load_algorithm", "whiten"]

ALGORITHMS = {
    "dr_grpo": dr_grpo.ALGORITHM,
    "grpo": grpo.ALGORITHM,
    "rloo": rloo.ALGORITHM,
    "reinforce++": reinforce_pp.ALGORITHM,
    "dapo": dapo.ALGORITHM,
    "gspo": gspo.ALGORITHM,
    "cispo": cispo.ALGORITHM,
    "sapo": sapo.ALGORITHM,
    "dppo": dppo.ALGORITHM,
    "gdpo": gdpo.ALGORITHM,
    "reinforce": reinforce.ALGORITHM,
    "rebn": rebn.ALGORITHM,
    "ppo": ppo.ALGORITHM,
    "turn_ppo": turn_ppo.ALGORITHM,
    "mtpo": mtpo.ALGORITHM,
    "distill": distill.ALGORITHM,
}


def load_algorithm(name: str) -> Algorithm:
    """Returns a built-in algorithm, or the one at `file.py:NAME` or `package.module:NAME`."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    if not is_import_path(name):
        similar = difflib.get_close_matches(name.lower(), ALGORITHMS, 1)
        hint = f"did you mean {similar[0]}?" if similar else f"there are {', '.join(ALGORITHMS)}"
        raise ValueError(f"{name!r} is neither a built-in algorithm nor file.py:NAME ({hint})")
    found = import_object(name, "algorithm")
    if not isinstance(found, Algorithm):
        raise ValueError(
            f"algorithm {name!r} is a {type(found).__name__}, not a fastrl.Algorithm. "
            "If it computes advantages, name an Algorithm(that_function)"
        )
    return found
