"""The built-in trainer: sampler, objectives, checkpoints and the loop that joins them."""
