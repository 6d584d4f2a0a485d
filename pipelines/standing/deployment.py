"""The assets as a job, with its nightly schedule and its sensors."""

import json
import uuid
from collections.abc import Iterator

import dagster as dg

from rlqual.errors import RlqualError
from rlqual.pipelines.standing import ledger, webhook
from rlqual.pipelines.standing.assets import qualification_assets
from rlqual.pipelines.standing.fingerprints import Fingerprint, changed, digest
from rlqual.pipelines.standing.settings import Settings
from rlqual.pipelines.standing.steps import SIGNED, Steps
from rlqual.pipelines.standing.subjects import Subject, all_partitions
from rlqual.recipe.loading import shipped_recipes
from rlqual.report.phrases import line

_DEFAULT_RECIPE = "smoke"

# The steps share a process, and so one Ray. A step that fails after its output does not stop the receipt.
EXECUTOR = dg.in_process_executor.configured(
    {"step_dependency_config": {"require_upstream_step_success": False}}, name="rlqual_in_process"
)
_WHY = "rlqual/why"
_CURSOR_VERSION = 1
_UNUSABLE = "unusable"
_INTERRUPTED = "the last run was interrupted"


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

    job = dg.define_asset_job(ledger.JOB, assets, description="Qualifies one recipe or check.", executor_def=EXECUTOR)
    schedules, sensors = [nightly(chosen, watched)], [on_change(chosen, watched)]
    if chosen.webhook_url:
        sensors.append(webhook.on_failure(chosen.webhook_url))
    return dg.Definitions(assets, jobs=[job], schedules=schedules, sensors=sensors, resources={"rlqual_steps": steps})


def nightly(settings: Settings, watched: dict[str, Subject]) -> dg.ScheduleDefinition:
    @dg.schedule(
        name="rlqual_nightly",
        job_name=ledger.JOB,
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING if settings.automate else dg.DefaultScheduleStatus.STOPPED,
    )
    def schedule(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        """Qualifies each watched partition, unless its last scheduled run is still waiting or running."""
        statuses = [dg.DagsterRunStatus.QUEUED, *ledger.RUNNING]
        busy = context.instance.get_runs(dg.RunsFilter(job_name=ledger.JOB, statuses=statuses, tags={_WHY: "nightly"}))
        for name in watched:
            if all(run.tags.get(ledger.PARTITION_TAG) != name for run in busy):
                yield dg.RunRequest(run_key=name, partition_key=name, tags={_WHY: "nightly"})

    return schedule


def on_change(settings: Settings, watched: dict[str, Subject]) -> dg.SensorDefinition:
    @dg.sensor(
        name="rlqual_on_change",
        job_name=ledger.JOB,
        minimum_interval_seconds=settings.sensor_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING if settings.automate else dg.DefaultSensorStatus.STOPPED,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Qualifies a partition again when its recipe, packet, weights, reward, source or packages change."""
        seen = _read_cursor(context.cursor)
        today = {name: _fingerprint(subject) for name, subject in watched.items()}
        requests, unanswered = [], []
        for name, fingerprint in today.items():
            runs = _runs_of_file(context.instance, name)
            if _ran_last_with(runs, fingerprint):
                continue
            why = _why(seen.get(name), fingerprint) if fingerprint != seen.get(name) else ""
            if not why and runs and ledger.was_cut_short(runs[0]):
                if runs[0].tags.get(_WHY) == _INTERRUPTED:  # once more is enough for a run that kills its machine
                    unanswered.append(f"{name} has no verdict, as its runs were interrupted. Launch it by hand.")
                else:
                    why = _INTERRUPTED
            if why:
                requests.append(dg.RunRequest(uuid.uuid4().hex, partition_key=name, tags={_WHY: why}))
        cursor = json.dumps({"version": _CURSOR_VERSION, "seen": today})
        idle = None if requests else " ".join(unanswered) or "Nothing has changed."
        return dg.SensorResult(requests, skip_reason=idle, cursor=cursor)

    return sensor


def _fingerprint(subject: Subject) -> Fingerprint:
    """A partition that has become unusable gets one run, which fails and says why."""
    try:
        return subject.fingerprint()
    except RlqualError as error:
        return {_UNUSABLE: digest(line(error, 200))}


def _read_cursor(cursor: str | None) -> dict[str, Fingerprint]:
    """A cursor of another version, or one edited by hand, is as good as none."""
    try:
        document = json.loads(cursor or "")
        seen = document["seen"] if document["version"] == _CURSOR_VERSION else {}
        return {name: dict(fingerprint) for name, fingerprint in seen.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _runs_of_file(instance: dg.DagsterInstance, partition: str) -> list[dg.DagsterRun]:
    """The newest first, of those that set out for a verdict on the partition as it is written."""
    runs = instance.get_runs(dg.RunsFilter(tags={ledger.PARTITION_TAG: partition}), limit=20)
    ours = filter(ledger.is_qualification, runs)
    whole = (run for run in ours if not run.asset_selection or SIGNED in run.asset_selection)
    return [run for run in whole if not run.tags.get(ledger.OVERRIDES_TAG)]


def _ran_last_with(runs: list[dg.DagsterRun], fingerprint: Fingerprint) -> bool:
    """Someone has launched it by hand, or the schedule has, and that run has its verdict or is on its way."""
    wanted = digest(fingerprint)[:16]
    for run in runs:
        if (tag := run.tags.get(ledger.FINGERPRINT_TAG)) not in (None, wanted):
            return False
        if tag and not ledger.was_cut_short(run):
            return True
    return False


def _why(before: Fingerprint | None, now: Fingerprint) -> str:
    if before is None:
        return "new"
    return "changed" if _UNUSABLE in before | now else f"{', '.join(changed(before, now))} changed"
