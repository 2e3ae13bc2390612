"""From problems to scored trajectories."""
