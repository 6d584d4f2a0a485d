"""The Dagster definitions that `rlqual ui` serves. `dagster dev -m rlqual.pipelines.definitions` loads them too."""

import dagster as dg

from rlqual.pipelines.comparison_asset import comparison_asset
from rlqual.pipelines.standing import Settings, definitions
from rlqual.pipelines.standing.deployment import EXECUTOR

defs = dg.Definitions.merge(
    definitions(Settings.from_environment()), dg.Definitions(assets=[comparison_asset()], executor=EXECUTOR)
)
