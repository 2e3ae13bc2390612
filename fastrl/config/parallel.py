"""Rollouts in other processes, on Ray."""

from typing import Self

from pydantic import model_validator

from fastrl.config.base import Settings, setting


class RaySettings(Settings):
    topic = "rollout workers on Ray"

    rollout_workers: int = setting(0, ge=0, le=4096, whole_run=True)
    """Sample and score in this many Ray workers, while the learner learns."""
    max_staleness: int = setting(1, ge=0, le=64)
    """The workers run this many steps ahead, so the weights that sampled a batch are at most so old."""
    worker_cpus: int = setting(1, ge=1, le=4096, may_change=True)
    """Each worker gets this many cores. If the learner has a GPU, each also gets one."""
    ray_address: str | None = setting(None, may_change=True)
    """Join the Ray cluster at HOST:PORT, or auto. By default one is started on this machine."""

    @model_validator(mode="after")
    def _fits_ray(self) -> Self:
        values = vars(self)
        if not self.rollout_workers:
            for name in ("max_staleness", "worker_cpus", "ray_address"):
                if values[name] != RaySettings.model_fields[name].default:
                    raise ValueError(f"{name} needs rollout_workers")
        elif values["judge"]:
            raise ValueError("rollout_workers cannot be used with a judge, whose labels one process keeps")
        elif values["tasks"]:
            raise ValueError("rollout_workers cannot be used with tasks: start a run for each")
        elif self.rollout_workers > values["prompts_per_step"]:
            raise ValueError(
                f"{self.rollout_workers} rollout_workers cannot share {values['prompts_per_step']} "
                "prompts_per_step: each takes whole groups"
            )
        return self
