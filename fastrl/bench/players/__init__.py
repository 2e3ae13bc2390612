"""What runs inside each model-scale contender's worker process."""
