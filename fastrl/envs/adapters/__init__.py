"""Environments from other packages, which are imported on use."""
