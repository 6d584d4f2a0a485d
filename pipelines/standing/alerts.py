"""Tells a webhook of each run that was rejected, broke off or could not start."""

from typing import Any

import dagster as dg

from rlqual.pipelines.standing import ledger, webhook
from rlqual.pipelines.standing.automation import JOB
from rlqual.redaction import redact
from rlqual.report.wording import line

_CHAT_MARKUP = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def on_failure(url: str) -> dg.SensorDefinition:
    """A sensor, not a step, so that a run whose process was killed is told of too."""

    @dg.run_failure_sensor(name="rlqual_webhook", default_status=dg.DefaultSensorStatus.RUNNING)
    def sensor(context: dg.RunFailureSensorContext) -> None:
        """Calls the webhook when a qualification is rejected or breaks off."""
        run = context.dagster_run
        if run.job_name == JOB or ledger.FOLDER_TAG in run.tags:
            failures = [event.step_failure_data for event in context.get_step_failure_events()]
            steps = [(f.user_failure_data and f.user_failure_data.description) or f.error for f in failures]
            document = _alert(context.instance, run, str(next(iter(steps), context.failure_event.message)))
            if document:
                webhook.post(url, document)

    return sensor


def _alert(instance: dg.DagsterInstance, run: dg.DagsterRun, error: str) -> dict[str, Any] | None:
    """None where only a team's own step failed, after `qualified`."""
    made = {}
    for entry in instance.all_logs(run.run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION):
        if (event := entry.asset_materialization) and event.asset_key.path[0] == "rlqual":
            made[event.asset_key.path[-1]] = {name: value.value for name, value in event.metadata.items()}
    if "qualified" in made:
        return None
    receipt = made.get("receipt", {})
    verdict = receipt["verdict"] if receipt.get("verdict") in ("rejected", "inconclusive") else "broken"
    cause = line(redact(str(receipt.get("cause") or error)))
    partition = run.tags.get(ledger.PARTITION_TAG)
    return {
        "format": "rlqual.alert",
        "version": 1,
        "text": f"rlqual: {partition} is {verdict}. {cause}".translate(_CHAT_MARKUP),
        "partition": partition,
        "verdict": verdict,
        "cause": cause,
        "run_dir": run.tags.get(ledger.FOLDER_TAG) or None,
        "dagster_run": run.run_id,
    }
