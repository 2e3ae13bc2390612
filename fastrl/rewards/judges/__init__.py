"""Who says which of two answers is better: a function, a reward model, a language model or a person."""
