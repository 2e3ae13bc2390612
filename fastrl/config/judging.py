"""Learning from a judge as the run goes."""

from typing import Any, Literal, Self

from pydantic import model_validator

from fastrl.config.base import Settings, Unused, setting

NO_ENSEMBLE = Unused(
    "in sea's baselines, which have no ensemble", lambda v: v["sea_mode"] in ("passive", "offline")
)


class JudgeSettings(Settings):
    topic = "judges"

    judge: str | None = setting(None, whole_run=True)
    """The judge compares answers. It is file.py:function, reward:REWARD, model:NAME, classifier:NAME,
    llm:NAME or person. With a judge there are no reward functions by default."""
    labels: str | None = setting(None, whole_run=True, path=True)
    """The judge's labels are kept in this file, which runs may share. By default it is in the run folder."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_for_a_judge(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        defaults: dict[str, Any] = {"reward": ()} if settings.get("judge") else {}
        if settings.get("algorithm") == "sea":
            defaults["group_size"] = 20
        elif settings.get("algorithm") == "mtpo" or str(settings.get("judge")).split(":")[0] == "person":
            defaults["group_size"] = 2  # one question; a group of 8 is 28
        return defaults | settings


class SeaSettings(Settings):
    topic = "--algorithm sea"

    sea_mode: Literal["best_arm", "explore_exploit", "passive", "offline"] = "best_arm"
    """The mode picks the two of group_size answers that the judge sees. The last two are sea's baselines."""
    loss: Literal["dpo", "ipo", "slic"] = "dpo"
    """Each pair is trained on with this loss."""
    beta: float = setting(0.1, gt=0)
    """The log-ratio to the starting model has this weight in the loss on a pair."""
    replay_updates: int = setting(0, ge=0)
    """Each step makes this many further updates, on pairs drawn from all that the judge has labelled."""
    judge_share: float = setting(0.7, NO_ENSEMBLE, gt=0, le=1)
    """This share of the prompts goes to the judge. The pairs of the others are model-labelled."""
    burn_in: int = setting(5, NO_ENSEMBLE, ge=0)
    """The judge gets every prompt for this many steps at the start."""
    ensemble_size: int = setting(20, NO_ENSEMBLE, ge=2, le=1024)
    """The reward model that picks the pairs is an ensemble of this many heads."""
    ensemble_updates: int = setting(5, NO_ENSEMBLE, ge=1)
    """The ensemble is updated this many times in each step."""
    ensemble_learning_rate: float = setting(1e-3, NO_ENSEMBLE, gt=0, le=1)
    """The ensemble has this learning rate."""

    @model_validator(mode="after")
    def _fits_sea(self) -> Self:
        values = vars(self)
        if values["algorithm"] != "sea":
            for name, field in SeaSettings.model_fields.items():
                if name not in Settings.model_fields and values[name] != field.default:
                    raise ValueError(f"{name} is a setting of --algorithm sea, not of {values['algorithm']}")
        elif values["group_size"] < 2:
            raise ValueError("sea picks two of a prompt's answers: group_size must be at least 2")
        elif values["kl_coef"] or values["gamma"] != 1:
            raise ValueError("sea has no kl_coef or gamma; beta keeps it near the starting model")
        return self
