"""Rollout workers on Ray, which run ahead of the learner."""
