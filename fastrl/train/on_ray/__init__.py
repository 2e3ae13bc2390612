"""Rollout workers on Ray, which run ahead of the learner. docs/scaling.md is the manual."""
