"""Readers for what RL frameworks print and save at launch. Everything is parsed as data; nothing is evaluated."""

from rlqual.launchlogs.files import read_log
from rlqual.launchlogs.launch import Launch, Log, Origin, Series, Setting, Step

__all__ = ["Launch", "Log", "Origin", "Series", "Setting", "Step", "read_log"]
