"""Weaker forms of the gates, for evidence that a trainer saved by itself: no witness, probes or process ids."""

from collections.abc import Callable

from rlqual.gates.case import Case

PARTIAL_GATES: dict[str, Callable[[Case], None]] = {}
