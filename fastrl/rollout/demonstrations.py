"""Episodes that nobody sampled: written conversations, and those of an environment's scripted player."""

import contextlib
from collections.abc import Iterator, Sequence

from fastrl.chat import ChatFormat, Tools, Transcript
from fastrl.envs import ChatEnv
from fastrl.rollout.episode import MakeEnv
from fastrl.types import Problem, Prompt, Trajectory

Exchange = tuple[Prompt, Tools, str]  # the whole context, the tools on offer, and the reply


def demonstrate(make_env: MakeEnv, problem: Problem, max_turns: int) -> Iterator[Exchange]:
    env = ChatEnv.of(make_env())
    try:
        context, _ = env.reset(problem.seed, problem if problem.prompt else None)
        for _ in range(max_turns):
            action = env.demonstrate()
            yield context, env.tools, action
            context, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break
    finally:
        with contextlib.suppress(Exception):  # the episode is over and stands
            env.close()


def recited(exchanges: Sequence[Exchange], chat_format: ChatFormat, group: int = 0) -> Trajectory:
    """In the very tokens that a rollout would have, with the replies as its actions."""
    transcript = Transcript(chat_format.for_environments)
    for context, tools, reply in exchanges:
        transcript.recite(context, reply, tools)
    return transcript.trajectory(group, terminated=True, info={})
