"""Multi-turn games, each with a scripted player."""
