"""The preflight check for online RL on language models."""

__version__ = "0.1.0"
