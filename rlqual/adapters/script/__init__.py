"""Runs someone else's command for one phase of a check, with hooks in each Python process that it starts."""
