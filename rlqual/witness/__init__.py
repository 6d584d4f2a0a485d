"""Runs the model and the reward again, plainly, and hands back numbers for the replay gates."""
