"""Tells a webhook of each run that was rejected, broke off or could not start. No message shows its secret URL."""

import json
import time
import urllib.error
import urllib.request
from dataclasses import asdict, dataclass, field
from email.utils import parsedate_to_datetime as parse_date
from http.client import HTTPException
from typing import Any, Final
from urllib.parse import urlsplit

import dagster as dg

from rlqual.errors import InputError, RlqualError
from rlqual.pipelines.standing import ledger
from rlqual.redaction import redact
from rlqual.report.phrases import counted, line

_CHAT_MARKUP = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_FAILURE: Final = dg.DagsterEventType.RUN_FAILURE
_LOOK_BACK_SECONDS = 3600  # on the first tick, which a run can fail before
_TICK_SECONDS = 20  # no delivery begins later, so a tick ends well within Dagster's minute
URL_VARIABLE = "RLQUAL_WEBHOOK_URL"
_TIMEOUT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 3600


@dataclass
class _Outbox:
    """The sensor's cursor."""

    record_id: int  # the last failure that was seen
    waiting: list[str] = field(default_factory=list)  # runs whose alert has not been delivered
    not_before: float = 0.0


def on_failure(url: str) -> dg.SensorDefinition:
    """A sensor, not a step, so that a killed run is told of too. Dagster's failure sensor would try each run once."""

    @dg.sensor(name="rlqual_webhook", default_status=dg.DefaultSensorStatus.RUNNING)
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Calls the webhook when a qualification is rejected or breaks off, until it takes the alert."""
        outbox = _read_outbox(context)
        _collect(context, outbox)
        problem = _deliver(context.instance, outbox, url) if time.time() >= outbox.not_before else "it asked to wait"
        cursor = json.dumps(asdict(outbox))
        if not (problem and outbox.waiting):
            return dg.SensorResult(skip_reason=f"{counted(len(outbox.waiting), 'alert')} waiting.", cursor=cursor)
        message = f"{counted(len(outbox.waiting), 'alert')} waiting for {URL_VARIABLE}: {problem}."
        if cursor == context.cursor:  # a tick that fails saves no cursor
            raise RlqualError(message)
        return dg.SensorResult(skip_reason=message, cursor=cursor)

    return sensor


def _read_outbox(context: dg.SensorEvaluationContext) -> _Outbox:
    try:
        saved = json.loads(context.cursor or "")
        return _Outbox(int(saved["record_id"]), list(saved.get("waiting", [])), float(saved.get("not_before", 0)))
    except (ValueError, LookupError, TypeError):
        old = dg.RunStatusChangeRecordsFilter(_FAILURE, before_timestamp=time.time() - _LOOK_BACK_SECONDS)
        return _Outbox(next((r.storage_id for r in context.instance.fetch_run_status_changes(old, 1).records), -1))


def _collect(context: dg.SensorEvaluationContext, outbox: _Outbox) -> None:
    """The runs of this code location that have failed since."""
    new = dg.RunStatusChangeRecordsFilter(_FAILURE, after_storage_id=outbox.record_id)
    here = context.code_location_origin and context.code_location_origin.location_name
    for record in context.instance.fetch_run_status_changes(new, 100, ascending=True).records:
        outbox.record_id = record.storage_id
        run = context.instance.get_run_by_id(record.run_id)
        if run and ledger.is_qualification(run) and run.run_id not in outbox.waiting:
            there = run.remote_job_origin and run.remote_job_origin.location_name
            if there == here:
                outbox.waiting.append(run.run_id)


def _deliver(instance: dg.DagsterInstance, outbox: _Outbox, url: str) -> str:
    """Returns the last problem. An alert that is refused does not hold up the others."""
    deadline, problem = time.monotonic() + _TICK_SECONDS, ""
    for run_id in list(outbox.waiting):
        try:
            if (run := instance.get_run_by_id(run_id)) and (document := _alert(instance, run)):
                post(url, document)
            outbox.waiting.remove(run_id)
        except Undelivered as error:
            problem = str(error)
            if error.pause:
                outbox.not_before = time.time() + error.pause
                break
        if time.monotonic() > deadline:
            break
    return problem


def _first_error(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str:
    """What a step said, or else what the run said."""
    for entry in instance.all_logs(run.run_id, of_type={dg.DagsterEventType.STEP_FAILURE, _FAILURE}):
        event = entry.get_dagster_event()
        if not event.is_step_failure:
            return str(event.message)
        if not ledger.was_cut_short(run):
            failure = event.step_failure_data
            return str((failure.user_failure_data and failure.user_failure_data.description) or failure.error)
    return "The run failed."


def _alert(instance: dg.DagsterInstance, run: dg.DagsterRun) -> dict[str, Any] | None:
    """None where only a team's own step failed, after `qualified`."""
    made = {}
    for entry in instance.all_logs(run.run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION):
        if (event := entry.asset_materialization) and event.asset_key.path[0] == "rlqual":
            made[event.asset_key.path[-1]] = {name: value.value for name, value in event.metadata.items()}
    if "qualified" in made:
        return None
    receipt = made.get("receipt", {})
    verdict = receipt["verdict"] if receipt.get("verdict") in ("rejected", "inconclusive") else "broken"
    cause = line(redact(str(receipt.get("cause") or _first_error(instance, run))))
    partition, overrides = run.tags.get(ledger.PARTITION_TAG), run.tags.get(ledger.OVERRIDES_TAG) or None
    subject = f"{partition} with {overrides}" if overrides else partition
    return {
        "format": "rlqual.alert",
        "version": 1,
        "text": f"rlqual: {subject} is {verdict}. {cause}".translate(_CHAT_MARKUP),
        "partition": partition,
        "overrides": overrides,
        "verdict": verdict,
        "cause": cause,
        "run_dir": run.tags.get(ledger.FOLDER_TAG) or None,
        "dagster_run": run.run_id,
    }


class Undelivered(RlqualError):
    def __init__(self, problem: str, pause: float = 0) -> None:
        super().__init__(problem)
        self.pause = pause  # seconds that the endpoint asked for


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST arrives as an empty GET, and would count as delivered."""

    def redirect_request(self, *request: Any) -> None:
        return None


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        usable = False
    if not usable or not url.isascii() or len(url.split()) > 1:
        raise InputError(f"{URL_VARIABLE}: must be an http or https URL, with no spaces and no `user:password@`.")


def post(url: str, document: dict[str, Any]) -> None:
    request = urllib.request.Request(url.strip(), json.dumps(document).encode(), {"Content-Type": "application/json"})
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        pause = _pause(error.headers.get("Retry-After", ""))
        raise Undelivered(f"it answered with status {error.code}", pause) from None
    except (OSError, HTTPException) as error:
        raise Undelivered(f"it could not be reached ({type(getattr(error, 'reason', error)).__name__})") from None


def _pause(retry_after: str) -> float:
    """The header holds seconds or a date."""
    try:
        seconds = int(retry_after) if retry_after.isdigit() else parse_date(retry_after).timestamp() - time.time()
    except ValueError:
        return 0
    return max(0, min(seconds, _LONGEST_PAUSE_SECONDS))
