"""The configs of `fastrl eval` and `fastrl train`, put together from the settings of each topic."""

from fastrl.config.base import COMMON, setting
from fastrl.config.continual import ContinualSettings
from fastrl.config.judging import JudgeSettings, SeaSettings
from fastrl.config.parallel import RaySettings
from fastrl.config.policy import PolicySettings
from fastrl.config.rlhf import RlhfSettings
from fastrl.config.run import EVAL_DATA_GIVEN, EVALUATION, HARDWARE, NOTHING_HELD_OUT, RunSettings
from fastrl.config.sampling import SamplingSettings
from fastrl.config.warm_up import WarmUpSettings


class EvalConfig(SamplingSettings):
    """Measure a model's accuracy, pass@k and lengths."""

    topic = COMMON

    samples: int = setting(1, ge=1)
    """This many completions are sampled for each problem."""
    temperature: float | None = setting(None, ge=0)
    """Sample at this temperature. By default it is 0 (greedy) for one sample, and 1 for more."""
    limit: int | None = setting(None, ge=1)
    """Use only this many problems."""
    out: str | None = setting(None, path=True)
    """Write the episodes to this new JSONL file."""
    probes: bool = False
    """Also measure accuracy and self-reflection under each prompt template: r1, qwen_math, chat and none."""
    baseline: str | None = setting(None, path=True)
    """Also measure this model, the one before training, in the same way."""
    run: str | None = setting(None, path=True)
    """Compare the first and last model of this folder of `fastrl train`, on its held-out problems."""


class TrainConfig(
    RlhfSettings,
    RaySettings,
    SeaSettings,
    JudgeSettings,
    ContinualSettings,
    WarmUpSettings,
    PolicySettings,
    RunSettings,
    SamplingSettings,
):
    """Improve a model by reinforcement learning."""

    command = "train"
    topic = EVALUATION

    eval_size: int = setting(100, EVAL_DATA_GIVEN, ge=0)
    """Hold out this many problems, and evaluate on them before and after."""
    samples_every: int = setting(10, ge=0, group=RunSettings.topic, may_change=True, whole_run=True)
    """Show a prompt with its best and worst completion every so many steps; 0 shows none."""
    kept_gib: float | None = setting(None, ge=0, le=1e6, group=HARDWARE, may_change=True, whole_run=True)
    """On a CPU, sampling keeps at most this many GiB of its results, so that the update need not compute
    them again. By default that is one rollout, or half of the memory that the run leaves."""
    eval_samples: int = setting(1, NOTHING_HELD_OUT, ge=1)
    """This many completions are sampled for each held-out problem."""
    eval_temperature: float | None = setting(None, NOTHING_HELD_OUT, ge=0)
    """Evaluate at this temperature. By default it is 0 (greedy) for one sample, and 1 for more."""
