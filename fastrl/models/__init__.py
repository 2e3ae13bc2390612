"""Hugging Face models: loading them, and their log-probabilities on packed batches."""
