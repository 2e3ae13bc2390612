"""Turns episodes and a loss into new weights."""

from fastrl.learner.learner import Learner
from fastrl.learner.optimizer import RejectedUpdate
from fastrl.learner.outputs import Outputs
from fastrl.learner.plan import Plan, Workload

__all__ = ["Learner", "Outputs", "Plan", "RejectedUpdate", "Workload"]
