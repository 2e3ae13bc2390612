"""Where episodes come from, and how they are sampled and scored."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from fastrl.config.base import COMMON, Data, Options, Settings, Unused, setting
from fastrl.config.prompts import PromptSettings

WITHOUT_REWARD = Unused("without a reward function", lambda v: not v["reward"])
NOTHING_TO_TIME = Unused(
    "without a reward function or a judge", lambda v: not (v["reward"] or v.get("judge"))
)
SAMPLING, ENVIRONMENTS, HARDWARE = "sampling", "environments and tools", Settings.topic


class SamplingSettings(PromptSettings):
    topic = "data and rewards"

    data: Data | None = setting(None, group=COMMON)
    """The problems are in this file, saved data set (FOLDER:SPLIT) or data set on the hub
    (NAME[:CONFIG]:SPLIT). By default they are generated sums."""
    prompt_column: str | None = None
    """The prompts are in this column, or in several separated by commas. The usual names need no flag."""
    answer_column: str | None = None
    """The answers are in this column."""
    max_prompt_tokens: int | None = setting(None, ge=1)
    """Skip the rows whose prompt, with its chat template, has more tokens than this."""
    reward: tuple[str, ...] = setting(("math",), group=COMMON)
    """Each reward function is math, package.module:function or file.py:function. The first decides accuracy.
    With an environment or an agent there are none by default."""
    reward_weights: tuple[float, ...] | None = setting(None, WITHOUT_REWARD)
    """The reward functions are added up with these weights, one for each."""
    reward_timeout: float | None = setting(None, NOTHING_TO_TIME, gt=0, may_change=True)
    """A reward function may take this many seconds on one batch, and a judge on one call."""
    system_prompt: str | None = None
    """This system message is put before each prompt that has none."""
    max_tokens: int = setting(256, ge=1, group=COMMON)
    """A completion, or one turn of an episode, has at most this many tokens."""
    stop: tuple[str, ...] = setting((), group=SAMPLING)
    """Any of these strings ends a completion."""
    top_k: int = setting(0, ge=0, group=SAMPLING)
    """Sample from this many of the likeliest tokens; 0 is off."""
    top_p: float = setting(1.0, gt=0, le=1, group=SAMPLING)
    """Sample from the likeliest tokens that hold this much probability."""
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = setting("auto", group=HARDWARE, whole_run=True)
    """Generation runs in this precision."""
    cache_gib: float | None = setting(None, gt=0, group=HARDWARE, may_change=True, whole_run=True)
    """The KV cache takes at most this many GiB."""
    max_batch: int | None = setting(None, ge=1, group=HARDWARE, may_change=True, whole_run=True)
    """The engine decodes at most this many sequences at once."""
    env: str | None = setting(None, group=COMMON)
    """The environment is a built-in name, gem:ID, reasoning-gym:NAME, package.module:Class or
    file.py:Class."""
    agent: str | None = setting(None, group=COMMON)
    """Episodes are played by this function, file.py:run or package.module:run, which is given an
    OpenAI-style endpoint and a problem, and returns the reward."""
    env_args: Options = setting(default_factory=dict, group=ENVIRONMENTS)
    """The environment is made with these options, each given as name=value."""
    tools: tuple[str, ...] = setting((), group=ENVIRONMENTS)
    """Add these tools to the environment: calculator, python, search:PATH, browser:HOSTS, mcp:SERVER or
    file.py:function."""
    max_turns: int = setting(50, ge=1, group=ENVIRONMENTS)
    """An episode is cut short after this many turns."""
    env_timeout: float = setting(60.0, gt=0, le=1e6, group=ENVIRONMENTS, may_change=True)
    """An episode is given up if a reset, a step or an agent's work between two replies takes more than this
    many seconds."""
    env_workers: int = setting(64, ge=1, le=4096, group=ENVIRONMENTS, may_change=True)
    """This many resets and steps, or episodes of an agent, may run at once."""

    @field_validator("reward", "reward_weights", "stop", "tools", mode="before")
    @classmethod
    def _one_as_many(cls, value: Any) -> Any:
        return (value,) if type(value) in (str, int, float) else value

    @model_validator(mode="before")
    @classmethod
    def _an_env_pays_for_itself(cls, settings: Any) -> Any:
        pays = isinstance(settings, dict) and (settings.get("env") or settings.get("agent"))
        return {"reward": (), **settings} if pays else settings

    @model_validator(mode="after")
    def _options_have_an_env(self) -> Self:
        if self.env is None and (self.env_args or self.tools):
            raise ValueError(f"{'env_args' if self.env_args else 'tools'} needs an env, such as dataset")
        return self

    @model_validator(mode="after")
    def _an_agent_writes_its_own_prompts(self) -> Self:
        values = vars(self) | {"algorithm sea": vars(self).get("algorithm") == "sea"}
        for name in ("env", "probes", "reward_pairs", "sft_steps", "supervised", "algorithm sea"):
            if self.agent is not None and values.get(name):
                raise ValueError(
                    f"{name} cannot be used with an agent, which decides what the model is asked"
                )
        return self
