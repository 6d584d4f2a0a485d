"""rlqual as a team's standing gate in Dagster. `definitions(Settings(...))` merges into any deployment."""

from rlqual.pipelines.standing.deployment import definitions
from rlqual.pipelines.standing.settings import Settings

__all__ = ["Settings", "definitions"]
