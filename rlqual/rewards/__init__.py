"""Reward functions: the built-in ones, and users' own in TRL's or verl's style."""

from rlqual.rewards.builtin import last_number
from rlqual.rewards.reward import Reward, load_reward, resolve_reward
from rlqual.rewards.styles import Completion

__all__ = ["Completion", "Reward", "last_number", "load_reward", "resolve_reward"]
