"""The three steps of RLHF in one run: SFT, a reward model on judged pairs, and RL against it."""
