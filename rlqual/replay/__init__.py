"""Log-probabilities and gradients, computed again from snapshots and tokens. It trusts nothing of the trainer's."""
