"""Tasks in a sequence, and what learning each does to the others and to the weights."""
