"""Toy tasks that the recipes train on. The environments among them are known by name to `envs.make`."""
