"""Each algorithm is a way to turn rewards into advantages, and some settings of the loss."""

from fastrl.algorithms import (
    dapo,
    dr_grpo,
    grpo,
    gspo,
    mtpo,
    ppo,
    rebn,
    reinforce,
    reinforce_pp,
    rloo,
    turn_ppo,
)

ALGORITHMS = {
    "dr_grpo": dr_grpo.ALGORITHM,
    "grpo": grpo.ALGORITHM,
    "rloo": rloo.ALGORITHM,
    "reinforce++": reinforce_pp.ALGORITHM,
    "dapo": dapo.ALGORITHM,
    "gspo": gspo.ALGORITHM,
    "reinforce": reinforce.ALGORITHM,
    "rebn": rebn.ALGORITHM,
    "ppo": ppo.ALGORITHM,
    "turn_ppo": turn_ppo.ALGORITHM,
    "mtpo": mtpo.ALGORITHM,
}
