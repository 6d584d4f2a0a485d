"""Reads what slime, Miles, vime and verl save, and torch distributed checkpoints, as evidence."""
