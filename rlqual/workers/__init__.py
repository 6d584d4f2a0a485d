"""Runs a phase in fresh processes: Ray actors, or forks of a warm server."""

from rlqual.workers.launchers import ForkLauncher, Launcher, RayLauncher

__all__ = ["ForkLauncher", "Launcher", "RayLauncher"]
