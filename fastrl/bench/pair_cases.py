"""A step of DPO."""

from functools import partial

from fastrl.bench import limits
from fastrl.bench.case import Case, Contender, Settings
from fastrl.bench.model_cases import LIMIT, NOT_COMPILED, PLAYERS, describe, setup
from fastrl.bench.workers import Worker

NOTE = (
    "Both sides run the reference model in each step. TRL has gradient checkpointing off and its data "
    "tokenised beforehand; fastrl's time includes tokenising. A micro-batch is counted in pairs."
)


def dpo(settings: Settings, length: int) -> Case:
    work, weights = setup(settings, *((2, 2, length, 4) if settings.smoke else (4, 2, length, 64)))
    least = 4 * weights.forward_flops(work, shared=True)  # the reference, forward, and twice that backward
    contenders = [Contender("fastrl", "fastrl", partial(Worker, f"{PLAYERS}.dpo:play", work), flops=least)]
    for size in sorted({min(size, work.prompts) for size in settings.trl_micro_batches or (4, 2, 1)}):
        start = partial(Worker, f"{PLAYERS}.trl_dpo:play", work, micro_batch=size)
        contenders.append(Contender(f"TRL, micro-batch {size}", "peer", start))
    return Case(
        f"a DPO step on pairs: {describe(settings, work)}",
        [*contenders, *limits.gemm(settings, least)],
        rounds=3,
        patience=45,
        notes=[LIMIT, NOTE, NOT_COMPILED],
    )
