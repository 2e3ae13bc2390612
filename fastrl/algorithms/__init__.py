"""Each algorithm is a way to turn rewards into advantages, and some settings of the loss."""

from fastrl.algorithms import dapo, dr_grpo, grpo, gspo, reinforce_pp, rloo

ALGORITHMS = {
    "dr_grpo": dr_grpo.ALGORITHM,
    "grpo": grpo.ALGORITHM,
    "rloo": rloo.ALGORITHM,
    "reinforce++": reinforce_pp.ALGORITHM,
    "dapo": dapo.ALGORITHM,
    "gspo": gspo.ALGORITHM,
}
