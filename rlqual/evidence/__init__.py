"""The evidence format: what trainers record, and all that gates may read."""

from rlqual.evidence.reader import read_run

__all__ = ["read_run"]
