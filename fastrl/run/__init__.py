"""The folder of a run and all that goes on around its steps: logs, checkpoints, resuming and the display."""
