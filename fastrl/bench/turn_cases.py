"""Episodes of several turns."""

from functools import partial

from fastrl.bench import limits
from fastrl.bench.case import Case, Contender, Settings
from fastrl.bench.model_cases import PLAYERS, model_name, setup
from fastrl.bench.workers import Worker

# By name: whether the cache outlives a turn, and its kind. The first of each pair is the default.
PEERS = [
    {
        "transformers on the history": (False, "dynamic"),
        "transformers on the history, static": (False, "static"),
    },
    {
        "transformers with its cache": (True, "dynamic"),
        "transformers with its cache, static": (True, "static"),
    },
]
NOTES = [
    "The limit counts the weights' products with each token run once, and no attention.",
    "A rate is that contender's own products, with those that it repeats, over its whole time.",
]


def episodes(settings: Settings) -> Case:
    count, turns, observed, said = (3, 3, 6, 4) if settings.smoke else (32, 6, 64, 32)
    work, weights = setup(settings, count, 1, observed, said)
    once = turns * (observed + said) - 1
    again = sum(turn * (observed + said) - 1 for turn in range(1, turns + 1))

    def flops(rows: int) -> float:
        return 2.0 * count * (weights.body * rows + weights.head * turns * said)

    ours = partial(Worker, f"{PLAYERS}.episodes:by_collector", work, length=turns)
    contenders = [Contender("fastrl", "fastrl", ours, flops=flops(once))]
    for modes in PEERS:
        for name, (keep, kind) in list(modes.items())[: None if settings.all_modes else 1]:
            player = f"{PLAYERS}.episodes:by_transformers"
            start = partial(Worker, player, work, length=turns, keep=keep, static=kind == "static")
            contenders.append(Contender(name, "peer", start, flops=flops(once if keep else again)))
    return Case(
        f"multi-turn rollouts: {model_name(settings)}, float32, {count} episodes of {turns} turns, "
        f"{observed}-token observations, {said} new tokens a turn",
        [
            *contenders,
            *limits.gemm(settings, flops(once)),
            *limits.bandwidth(settings, 4 * sum(weights) * turns * said),  # every weight, at every step
        ],
        rounds=3,
        patience=150,
        notes=NOTES,
    )
