"""Plays episodes with an agent that calls the policy over HTTP."""

import asyncio
import copy
import functools
import math
import secrets
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.requests import Request as HttpRequest

from fastrl.engine import Engine, SamplingParams
from fastrl.rollout.arena import Limits, from_episode
from fastrl.serve.app import bearer, make_app
from fastrl.serve.batcher import Batcher
from fastrl.serve.endpoint import LOOPBACK, Endpoint, bypass_proxies
from fastrl.serve.episode import AgentEpisode
from fastrl.serve.errors import ApiError
from fastrl.serve.listener import Listener, bind
from fastrl.serve.prompts import Prompter
from fastrl.types import Problem, Trajectory
from fastrl.user_code.calling import Call, Caller, TimedOut
from fastrl.user_code.worker import InWorker, Restarted

Agent = Callable[[Endpoint, Problem], Any]

POLL_SECONDS = 0.005  # how soon an agent's return is noticed while the engine has nothing to do
BLOCKED_SECONDS = 2.0  # an event loop that cannot run an empty task in this time is blocked
_OVER = "this key belongs to no episode here: each episode has its own base_url and api_key until it ends"


@dataclass(eq=False)
class _Attempt:
    """One run of the agent."""

    number: int  # of its episode in the batch
    name: str
    key: str
    episode: AgentEpisode
    caller: Caller
    timeout: float
    call: Call = field(default_factory=lambda: Call("the agent", None))  # until it has started
    replies: int = 0  # that it had received when its clock was last set back

    def is_late(self, elapsed: float) -> bool:
        """Keeps its clock, which starts anew with each reply and stands still while it waits for one."""
        call, episode, now = self.call, self.episode, time.monotonic()
        assert call.deadline is not None
        if episode.is_waiting():
            call.deadline += elapsed
        elif (replies := episode.replies()) > self.replies:
            self.replies, call.deadline = replies, now + self.timeout
        return call.outcome is None and now > call.deadline and not episode.is_waiting()


class AgentPlayer:
    """Runs `agent(endpoint, problem)` for each episode, and steps the engine on the calling thread meanwhile.

    An agent may work for `limits.timeout` seconds between two replies. Waiting for the engine does not count.
    """

    def __init__(
        self,
        engine: Engine,
        agent: Agent,
        limits: Limits,
        use_template: bool = True,
        system_prompt: str | None = None,
    ) -> None:
        self._system_prompt = system_prompt
        self._engine, self._agent, self._limits = engine, agent, limits
        if isinstance(agent, InWorker):
            agent.timed = False
        self._prompter = Prompter(engine, use_template)
        self._batcher = Batcher(engine, max_queue=1 << 20)  # the limits of its episodes bound it
        self._caller = Caller("fastrl-agent")
        self._running: dict[str, _Attempt] = {}  # by name
        self._has_warned = False

    def __call__(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        """`params.n` trajectories for each problem, in order."""
        size, trajectories = params.n, dict[int, Trajectory]()
        waiting = deque((number, False) for number in range(len(problems) * size))
        checked = time.monotonic()
        try:
            while waiting or self._running:
                while waiting and len(self._running) < self._limits.workers:
                    number, alone = waiting.popleft()
                    self._start(number, problems[number // size], from_episode(params, number), alone)
                self._batcher.step(POLL_SECONDS)
                before, checked = checked, time.monotonic()
                late = [attempt for attempt in self._running.values() if attempt.is_late(checked - before)]
                if late and self._is_blocked() and any(attempt.caller is self._caller for attempt in late):
                    waiting += [(attempt.number, True) for attempt in self._evacuate()]
                for attempt in [a for a in self._running.values() if a.call.outcome or a in late]:
                    self._stop(attempt)
                    if isinstance(attempt.call.wait().error, Restarted):
                        waiting.append((attempt.number, attempt.caller is not self._caller))
                    else:
                        trajectories[attempt.number] = self._trajectory(attempt, attempt.number // size)
        finally:
            for attempt in list(self._running.values()):
                self._stop(attempt)
            self._batcher.abort(ApiError(401, _OVER, code="invalid_api_key"))
        return [trajectories[number] for number in range(len(trajectories))]

    def _start(self, number: int, problem: Problem, params: SamplingParams, alone: bool) -> None:
        name, key = secrets.token_hex(8), secrets.token_urlsafe(24)
        episode = AgentEpisode(self._prompter, problem, params, self._limits.max_turns)
        caller = Caller("fastrl-agent") if alone else self._caller
        attempt = _Attempt(number, name, key, episode, caller, self._limits.timeout)
        self._running[name] = attempt  # before the agent can call
        endpoint = Endpoint(f"{self._listener.url}/episodes/{name}/v1", key, episode.model)
        # Agents append to the prompt's messages, and the other episodes must not see that.
        own = replace(problem, columns={**problem.columns}, system=problem.system or self._system_prompt)
        what = f"the agent {getattr(self._agent, '__name__', '')}".strip()
        attempt.call = caller.start(
            what, self._agent, (endpoint, copy.deepcopy(own)), seconds=attempt.timeout
        )

    def _stop(self, attempt: _Attempt) -> None:
        del self._running[attempt.name]
        limit = f"{self._limits.timeout:g} s; --env-timeout sets the limit"
        attempt.call.abandon(TimeoutError(f"the agent neither called nor returned in {limit}"))
        for job in attempt.episode.close():
            self._batcher.cancel(job, ApiError(401, _OVER, code="invalid_api_key"))

    def _is_blocked(self) -> bool:
        """Whether some async agent has blocked the event loop that they share, as time.sleep would.

        A worker that an agent has frozen answers once it has been killed and started again.
        """
        probe = self._caller.start("a probe", self._beside_agent(asyncio.sleep), [0], seconds=BLOCKED_SECONDS)
        return isinstance(probe.wait().error, TimedOut)

    def _beside_agent(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return InWorker(self._agent.worker, function) if isinstance(self._agent, InWorker) else function

    def _evacuate(self) -> list[_Attempt]:
        """Gives up the shared loop. Its episodes begin again on a loop each, where only the culprit hangs."""
        message = (
            "an async agent has blocked the event loop that episodes share, so they begin again on a loop "
            "each. Inside `async def`, await everything that waits, and use AsyncOpenAI"
        )
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=5)
        stuck = [a for a in self._running.values() if a.caller is self._caller and a.call.outcome is None]
        for attempt in stuck:
            self._stop(attempt)
        self._caller = Caller("fastrl-agent")
        return stuck

    def _trajectory(self, attempt: _Attempt, group: int) -> Trajectory:
        if (overridden := attempt.episode.overridden) and not self._has_warned:
            self._has_warned = True
            message = f"the agent's {', '.join(sorted(overridden))} gave way to the run's sampling settings"
            warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=4)
        assert attempt.call.outcome is not None
        value, error = attempt.call.outcome
        reward = _finite(value)
        if error is None and value is not None and reward is None:
            error = TypeError(f"the agent must return a finite number or None, not {value!r:.80}")
        return attempt.episode.trajectory(group, reward, error, self._engine.version)

    @functools.cached_property
    def _listener(self) -> Listener:
        bypass_proxies()
        self._beside_agent(bypass_proxies)()
        authorise = functools.partial(_authorise, self._running)  # a method would keep self alive
        listener = Listener(make_app(self._batcher, authorise, "/episodes/{episode}"), bind(LOOPBACK, 0))
        weakref.finalize(self, listener.close, wait=False)
        return listener


def _authorise(running: dict[str, _Attempt], http: HttpRequest) -> AgentEpisode:
    attempt = running.get(http.path_params["episode"])
    if attempt is None or not secrets.compare_digest(bearer(http), attempt.key.encode()):
        raise ApiError(401, _OVER, code="invalid_api_key")
    return attempt.episode


def _finite(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # such as an array of several numbers
        return None
