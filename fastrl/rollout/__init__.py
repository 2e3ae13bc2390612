"""From problems and environments to scored trajectories."""

from fastrl.rollout.collector import collect
from fastrl.rollout.replay import ReplayBuffer
from fastrl.rollout.responder import Responder
from fastrl.rollout.tensordicts import from_tensordict, to_tensordict
from fastrl.types import Trajectory, Turn

__all__ = ["ReplayBuffer", "Responder", "Trajectory", "Turn", "collect", "from_tensordict", "to_tensordict"]
