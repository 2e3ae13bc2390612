"""The environments and wrappers of gem-llm."""

import contextlib
import copy
import difflib
import functools
import inspect
import logging
import re
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from fastrl.envs.adapters.evaluated import guarded_score, prepare
from fastrl.envs.adapters.global_random import GlobalRandom, narrowed
from fastrl.envs.adapters.grader import GraderError, grader_for
from fastrl.envs.base import Context, Info, Step, check_flag
from fastrl.envs.chat_env import Env
from fastrl.user_code.calling import attempt
from fastrl.user_code.outages import Outage, retrying

_LOADING = threading.Lock()
_WARM_UP = r"import gem.envs.math_env as m; m.MathEnv.check_correct(r'\boxed{\frac{x}{2}+\sqrt{2}}', 'x^2')"


class Gem(Env):
    """`gem.make(env_id, **options)` inside `wrappers`: GEM's names for them, or functions of an environment.

    With an observation wrapper the observation is GEM's own `Context`; without, a chat message.
    """

    def __init__(
        self,
        env_id: str,
        /,
        wrappers: str | Sequence[str | Callable[[Any], Any]] = (),
        tokenizer: Any = None,
        max_history_length: int | None = None,
        allow_unsafe: bool = False,
        **options: Any,
    ) -> None:
        with _LOADING:
            gem = _import()
            tokenizer = _tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        if env_id not in (known := gem.envs.registration.ENV_REGISTRY):
            nearest = ", ".join(difflib.get_close_matches(env_id, known, cutoff=0))
            raise ValueError(f"GEM has no environment {env_id!r}; the nearest are {nearest}")
        if str(known[env_id].entry_point).startswith("gem.envs.math_"):
            options["use_mp"] = False  # or each episode would fork a pool, only to have it replaced
        self._base = _OwnRandom(lambda: gem.make(env_id, **options))
        _check_options(env_id, self._base.unwrapped, options)
        layers = [self._base]
        for wrapper in filter(None, wrappers.split(",")) if isinstance(wrappers, str) else wrappers:
            wrap = (
                _named(wrapper.strip(), tokenizer, max_history_length)
                if isinstance(wrapper, str)
                else wrapper
            )
            layers.append(wrap(layers[-1]))
            if tools := getattr(layers[-1], "tools", None):
                layers[-1].tools = [_patient(tool) for tool in tools]  # type: ignore[attr-defined]
        self.env = layers[-1]
        self._formats = any(isinstance(layer, _observation_wrapper()) for layer in layers)
        if max_history_length is not None and not self._formats:
            raise ValueError('max_history_length needs an observation wrapper, such as wrappers="concat"')
        runners = [*layers, *(tool for layer in layers for tool in getattr(layer, "tools", ()))]
        unsafe = any(getattr(runner, "sandbox_type", None) == "none" for runner in runners)
        if unsafe and not check_flag("allow_unsafe", allow_unsafe):
            raise ValueError(
                "GEM would run the model's code with your files and network in reach. Use fastrl's isolated "
                'tool, Tools("python"), or pass allow_unsafe=True'
            )

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        observation, info = self.env.reset(seed=narrowed(seed))
        return self._observation(observation, info), {**info, "success": False}

    def step(self, action: str) -> Step:
        self._base.success = False
        observation, reward, terminated, truncated, info = self.env.step(str(action))
        if (terminated or truncated) and not self._formats:
            text = "" if "TERMINAL_STATE" in observation else observation
        else:
            text = self._observation(observation, info)
        return Step(
            text, float(reward), bool(terminated), bool(truncated), {"success": self._base.success, **info}
        )

    def demonstrate(self) -> str:
        """A random move, where the environment offers one."""
        with self._base.stream.lent():
            return self._base.unwrapped.sample_random_action()

    def close(self) -> None:
        if pool := getattr(self._base, "mp_pool", None):
            pool.terminate()
        if close := getattr(self._base, "close", None):
            close()

    def _observation(self, text: str, info: Info) -> str:
        if self._formats:
            return Context(text)
        parts = info.get("prefix"), text, info.get("suffix")  # games keep their board in the suffix
        return "\n".join(part.rstrip("\n") for part in parts if part)


class _OwnRandom:
    """The innermost layer, so that tool wrappers run while other episodes hold the global generators."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.stream, self.success = GlobalRandom(), False
        with self.stream.lent():  # constructors call reset()
            self._env = make()
        home = type(self._env).__module__
        if home == "gem.envs.reasoning_gym":
            self._env.reward_fn = functools.partial(guarded_score, self._env.ds)
            prepare(type(self._env.ds))
        elif home.startswith("gem.envs.math_"):
            self._env.use_mp, self._env.mp_pool = True, _SandboxedPool()
        self._steps_draw = not home.startswith("gem.envs.") or "game_env" in home  # GEM's graders do not

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def __dir__(self) -> list[str]:  # GEM's wrappers copy what is listed here
        return dir(self._env)

    def reset(self, seed: int | None = None) -> Any:
        with self.stream.lent(seed):
            return self._env.reset(seed)

    def step(self, action: str) -> Any:
        with self.stream.lent() if self._steps_draw else contextlib.nullcontext():
            result = observation, reward, terminated, _, info = self._env.step(action)
        # GEM reports no success. Its games, some of which pay a win in parts, congratulate the winner.
        won = terminated and (reward >= 1 or observation.startswith("Congratulations"))
        self.success = bool(info.get("correct", won))
        return result


class _SandboxedPool:
    """Takes the place of the pool in which GEM's math environments give their grader one second."""

    def __init__(self) -> None:
        self._grader = grader_for("gem.envs.math_env", _WARM_UP)

    def apply_async(self, check: Callable[[str, Any], bool], args: tuple[str, Any]) -> Any:
        return SimpleNamespace(get=lambda timeout: self._is_correct(check, *args, timeout))

    def _is_correct(self, check: Callable[[str, Any], bool], action: str, gold: Any, seconds: float) -> bool:
        try:
            return bool(self._grader.score(check, action, gold, seconds=seconds))
        except GraderError:
            self._grader.score(check, "", gold, seconds=seconds)  # raises if the fault is not the answer's
            return False

    def close(self) -> None:
        """The process is shared, and stays."""

    terminate = close


def _patient(tool: Any) -> Any:
    """GEM's search hands the model the error of a server that is down. This one waits, and then raises."""
    if type(tool).__module__ != "gem.tools.search_tool" or "_search" in vars(tool):
        return tool

    def search(query: str) -> str:
        result = tool._search(query)
        failure = re.fullmatch(r"\[SearchTool Error: (.*)\]", result, re.S)
        if failure and not re.match(r"(400|413|414|422) ", failure[1]):  # these are about the query
            raise Outage(f"GEM's search: {failure[1]}")
        return result

    patient = copy.copy(tool)  # all episodes share the original
    patient._search = lambda query: retrying(lambda: attempt(lambda: search(query))).result()
    return patient


@functools.cache
def _import() -> Any:
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        import gem.envs.registration
    except ImportError as error:
        raise ImportError(f"GEM's environments need gem-llm ({error}): pip install gem-llm") from error
    finally:  # importing it turns on every library's INFO messages
        root.handlers[:] = handlers
        root.setLevel(level)
    return gem


@functools.lru_cache(maxsize=2)
def _tokenizer(name: str) -> Any:
    from fastrl.models.loading import load_tokenizer

    return load_tokenizer(name)


def _observation_wrapper() -> type:
    from gem.wrappers.observation_wrapper import ObservationWrapper

    return ObservationWrapper


def _named(name: str, tokenizer: Any, max_history_length: int | None) -> Callable[[Any], Any]:
    from gem.wrappers.wrapper_factory import TOKENIZER_REQUIRED, WRAPPER_FACTORY

    if name not in WRAPPER_FACTORY:
        raise ValueError(f"GEM has no wrapper {name!r}; it has {', '.join(WRAPPER_FACTORY)}")
    if name in TOKENIZER_REQUIRED and tokenizer is None:
        raise ValueError(f"the wrapper {name!r} needs the option tokenizer: a tokenizer, or a model's name")
    wrap = WRAPPER_FACTORY[name]
    if getattr(wrap, "func", None) is _observation_wrapper():
        return functools.partial(wrap, tokenizer=tokenizer, max_history_length=max_history_length)
    return wrap


def _check_options(env_id: str, env: Any, options: dict[str, Any]) -> None:
    """Most of GEM's constructors take `**_`, and so would ignore a misspelt option."""
    parameters = inspect.signature(type(env)).parameters
    if "_" in parameters and (unknown := set(options) - set(parameters)):
        known = ", ".join(name for name in parameters if name != "_")
        raise ValueError(f"{env_id} has no option {min(unknown)!r}. Its options are {known}")
