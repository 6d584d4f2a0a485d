"""Puts the assets, job, schedule and sensors together."""

from collections.abc import Iterator

import dagster as dg

from rlqual.pipelines.standing import alerts, automation
from rlqual.pipelines.standing.assets import qualification_assets
from rlqual.pipelines.standing.settings import Settings
from rlqual.pipelines.standing.steps import Steps
from rlqual.pipelines.standing.subjects import all_partitions
from rlqual.recipe.loading import shipped_recipes

_DEFAULT_RECIPE = "smoke"

# The steps share a process, and so one Ray. A step that fails after its output does not stop the receipt.
EXECUTOR = dg.in_process_executor.configured(
    {"step_dependency_config": {"require_upstream_step_success": False}}, name="rlqual_in_process"
)


def definitions(settings: Settings | None = None) -> dg.Definitions:
    """Every name in it begins with `rlqual`, and it sets no default executor or I/O manager."""
    chosen = settings or Settings()
    subjects = all_partitions(chosen.recipes)
    own = {name: subject for name, subject in subjects.items() if name not in shipped_recipes()}
    watched = own or {_DEFAULT_RECIPE: subjects[_DEFAULT_RECIPE]}
    assets = qualification_assets(dg.StaticPartitionsDefinition(list(subjects)), chosen.pool)

    @dg.resource(description="Runs rlqual's stages, and keeps its workers' launcher between phases.")
    def steps(context: dg.InitResourceContext) -> Iterator[Steps]:
        resource = Steps(chosen, subjects)
        try:
            yield resource
        finally:
            assert context.instance is not None
            resource.close(context.instance, context.run.run_id if context.run else "")

    job = dg.define_asset_job(
        automation.JOB, assets, description="Qualifies one recipe or check.", executor_def=EXECUTOR
    )
    return dg.Definitions(
        assets=assets,
        jobs=[job],
        schedules=[automation.nightly(chosen, watched)],
        sensors=[
            automation.on_change(chosen, watched),
            *([alerts.on_failure(chosen.webhook_url)] if chosen.webhook_url else []),
        ],
        resources={"rlqual_steps": steps},
    )
