"""One episode in progress: an environment, and the transcript of what the policy saw and said."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from fastrl.chat import ChatFormat, Transcript
from fastrl.engine import Completion
from fastrl.envs import ChatEnv, Step
from fastrl.rollout.workers import within
from fastrl.types import Action, Message, Problem, Trajectory
from fastrl.user_code.worker_child import place_of

MakeEnv = Callable[[], Any]


def runs_inline(make_env: MakeEnv, timeout: float) -> bool:
    """Asks an environment made for the purpose. One that fails to answer has promised nothing."""

    def ask() -> bool:
        with contextlib.closing(ChatEnv.of(make_env())) as env:
            return env.inline

    return bool(within(timeout, ask).value)


def describe(error: BaseException) -> str:
    where = f" ({place})" if (place := place_of(error)) else ""
    return f"{type(error).__name__}: {error}"[:1000] + where


class Episode:
    """`open`, `step` and `close` call the environment, and may run on another thread. The rest may not."""

    def __init__(self, make_env: MakeEnv, problem: Problem, group: int, chat_format: ChatFormat) -> None:
        self.problem, self.group = problem, group
        self.transcript = Transcript(chat_format.for_environments)
        self._format = chat_format
        self.env: ChatEnv | None = None
        self._make_env = make_env
        self._opening: list[Message] = []
        self._metrics: dict[str, float] = {}
        self._info: dict[str, Any] = {}
        self._terminated = False

    def open(self) -> Step:
        self.env = ChatEnv.of(self._make_env())
        context, info = self.env.reset(self.problem.seed, self.problem if self.problem.prompt else None)
        self._opening = list(self.env.messages)
        return Step(context, info=info)

    @property
    def may_wait(self) -> bool:
        """A function may make environments of several kinds, and only some of them inline."""
        return self.env is not None and not self.env.inline

    def act(self, reply: Completion, stop: Sequence[str], version: int) -> Action:
        """Records what the policy sampled, and returns it as the environment is to get it."""
        assert self.env is not None
        ids, logprobs = reply.token_ids, reply.logprobs
        text = self._format.said(reply.text, ids, self.transcript.prompt, self.env.tools, stop)
        self.transcript.act(text, ids, logprobs, version, routing=reply.routing)
        return Action(text, ids, logprobs, reply.prompt_token_ids, reply.finish_reason != "stop")

    def step(self, action: str) -> Step:
        assert self.env is not None
        return Step(*self.env.step(action))

    def close(self) -> None:
        if self.env is not None:
            with contextlib.suppress(Exception, SystemExit):  # the episode is over and its outcome stands
                self.env.close()

    def record(self, step: Step) -> None:
        assert self.env is not None
        if self.transcript.turns:
            self.transcript.pay(step.reward)
        self._terminated = step.terminated
        self._metrics |= {str(name): float(value) for name, value in step.info.get("metrics", {}).items()}
        if "success" in step.info:
            self._info["success"] = float(step.info["success"])
        if not step.terminated:  # a critic needs the last observation of an episode that is cut short
            self.transcript.observe(step.observation, self.env.tools)

    def overflow(self, room: int) -> None:
        if not self.transcript.turns:
            length = len(self.transcript.context)
            raise ValueError(f"the first observation has {length} tokens, and the model has room for {room}")
        self._info["overflow"] = True

    def fail(self, error: BaseException) -> None:
        """What it earned so far counts for nothing: an error is not a reward of 0."""
        self._info = {"error": describe(error)}
        self._terminated = False
        self.transcript.forfeit()

    def trajectory(self) -> Trajectory:
        messages = list(self.env.messages) if self.env else []
        info = {"source": self.problem.source, **self._info, "prompt": self._opening}
        info["completion"] = messages[len(self._opening) :]
        if "answer" in self.problem.columns:
            info["answer"] = self.problem.columns["answer"]
        if self._metrics:
            info["metrics"] = self._metrics
        return self.transcript.trajectory(self.group, self._terminated, info)
