"""Log-probabilities and gradients, computed again from snapshots and tokens. It trusts nothing of the trainer's."""

SMALL_MODEL = 5_000_000  # parameters; below this a phase takes seconds, and replay covers more
