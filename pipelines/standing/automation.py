"""The nightly schedule and the change sensor."""

import json
import uuid
from collections.abc import Iterator

import dagster as dg

from rlqual.errors import RlqualError
from rlqual.pipelines.standing import ledger
from rlqual.pipelines.standing.fingerprints import Fingerprint, changed, digest
from rlqual.pipelines.standing.settings import Settings
from rlqual.pipelines.standing.steps import hasher
from rlqual.pipelines.standing.subjects import Subject
from rlqual.report.wording import line

JOB = "rlqual_qualify"
_WHY = "rlqual/why"
_CURSOR_VERSION = 1
_UNUSABLE = "unusable"


def nightly(settings: Settings, watched: dict[str, Subject]) -> dg.ScheduleDefinition:
    @dg.schedule(
        name="rlqual_nightly",
        job_name=JOB,
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING if settings.automate else dg.DefaultScheduleStatus.STOPPED,
    )
    def schedule(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        """Qualifies each watched partition, unless its last scheduled run is still waiting or running."""
        statuses = [dg.DagsterRunStatus.QUEUED, *ledger.RUNNING]
        busy = context.instance.get_runs(dg.RunsFilter(job_name=JOB, statuses=statuses, tags={_WHY: "nightly"}))
        for name in watched:
            if all(run.tags.get(ledger.PARTITION_TAG) != name for run in busy):
                yield dg.RunRequest(run_key=name, partition_key=name, tags={_WHY: "nightly"})

    return schedule


def on_change(settings: Settings, watched: dict[str, Subject]) -> dg.SensorDefinition:
    @dg.sensor(
        name="rlqual_on_change",
        job_name=JOB,
        minimum_interval_seconds=settings.sensor_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING if settings.automate else dg.DefaultSensorStatus.STOPPED,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Qualifies a partition again when its recipe, packet, weights, reward, source or packages change."""
        seen = _read_cursor(context.cursor)
        today = {name: _fingerprint(settings, subject) for name, subject in watched.items()}
        requests = [
            dg.RunRequest(uuid.uuid4().hex, partition_key=name, tags={_WHY: _why(seen.get(name), fingerprint)})
            for name, fingerprint in today.items()
            if fingerprint != seen.get(name) and not _ran_last_with(context.instance, name, fingerprint)
        ]
        cursor = json.dumps({"version": _CURSOR_VERSION, "seen": today})
        return dg.SensorResult(requests, skip_reason=None if requests else "Nothing has changed.", cursor=cursor)

    return sensor


def _fingerprint(settings: Settings, subject: Subject) -> Fingerprint:
    """A partition that has become unusable gets one run, which fails and says why."""
    try:
        return subject.fingerprint(hasher(settings))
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


def _ran_last_with(instance: dg.DagsterInstance, partition: str, fingerprint: Fingerprint) -> bool:
    """Someone has already launched it by hand, or the schedule has."""
    runs = instance.get_runs(dg.RunsFilter(tags={ledger.PARTITION_TAG: partition}), limit=20)
    last = next((run.tags[ledger.FINGERPRINT_TAG] for run in runs if ledger.FINGERPRINT_TAG in run.tags), None)
    return last == digest(fingerprint)[:16]


def _why(before: Fingerprint | None, now: Fingerprint) -> str:
    if before is None:
        return "new"
    return "changed" if _UNUSABLE in before | now else f"{', '.join(changed(before, now))} changed"
