"""rlqual as a team's standing gate in Dagster. `definitions(Settings(...))` merges into any deployment."""

from rlqual.pipelines.standing.settings import Settings
from rlqual.pipelines.standing.wiring import definitions

__all__ = ["Settings", "definitions"]
