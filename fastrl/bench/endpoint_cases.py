"""What the OpenAI-style endpoint costs, against the same work without HTTP."""

from functools import partial

from fastrl.bench.case import Case, Contender, Settings
from fastrl.bench.model_cases import PLAYERS, TOLERANCES, describe, model_name, setup
from fastrl.bench.workers import Worker


def clients(settings: Settings) -> Case:
    work, _ = setup(settings, *((3, 1, 6, 4) if settings.smoke else (32, 1, 128, 128)))
    served = partial(Worker, f"{PLAYERS}.endpoint:play", work, dtype="float32")
    direct = partial(Worker, f"{PLAYERS}.engine:play", work, dtype="float32")
    return Case(
        f"serving, a client for each prompt: {describe(settings, work)}",
        [
            Contender("fastrl", "fastrl", partial(served, stream=False)),
            Contender("fastrl streamed", "fastrl", partial(served, stream=True)),
            Contender("Engine.generate", "peer", direct, TOLERANCES["float32"]),
        ],
        rounds=3,
        patience=150,
        notes=["The clients are the openai package's, in a second process on the same cores as the server."],
    )


def agent_episodes(settings: Settings) -> Case:
    count, turns, observed, said = (3, 3, 6, 4) if settings.smoke else (32, 6, 64, 32)
    work, _ = setup(settings, count, 1, observed, said)
    return Case(
        f"an agent's rollouts: {model_name(settings)}, float32, {count} episodes of {turns} turns, "
        f"{observed}-token observations, {said} new tokens a turn",
        [
            Contender(
                "fastrl", "fastrl", partial(Worker, f"{PLAYERS}.episodes:by_agent", work, length=turns)
            ),
            Contender(
                "as an Env", "peer", partial(Worker, f"{PLAYERS}.episodes:by_collector", work, length=turns)
            ),
        ],
        rounds=3,
        patience=150,
        notes=[
            "Each episode makes its own client of the openai package, and sends its whole text each turn."
        ],
    )
