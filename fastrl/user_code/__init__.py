"""Finding and calling what users write: reward functions, environments, tools and judges."""
