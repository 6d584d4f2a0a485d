import socket
import time
import traceback
from email.utils import formatdate

import dagster as dg
import pytest

from rlqual.errors import RlqualError
from rlqual.pipelines.standing import webhook
from tests.dagster_ui.support import FAULTY, JOB, Sensor, folder_of, qualify, settings_in, webhook_server


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def killed_runs(instance, count):
    runs = [instance.add_run(dg.DagsterRun(JOB, tags={"dagster/partition": "tiny"})) for _ in range(count)]
    for run in runs:
        instance.report_run_failed(run, "Its process died.")
    return [run.run_id for run in runs]


def sensor_for(url, folder, instance):
    return Sensor(settings_in(folder, webhook_url=url), instance, "rlqual_webhook")


def test_rejected_and_broken_runs_are_posted_once_and_other_jobs_are_not(tmp_path, instance):
    @dg.asset
    def theirs():
        raise ValueError

    with webhook_server() as (url, received):
        settings = settings_in(tmp_path, {"sgd.yaml": FAULTY, "typo.yaml": "<!channel>: 1\nmodel: {}"}, webhook_url=url)
        rejected = qualify(settings, instance, "sgd.yaml", {"training": {"seed": 1}})
        qualify(settings, instance, "typo.yaml")
        dg.materialize([theirs], instance=instance, raise_on_error=False)
        sensor = Sensor(settings, instance, "rlqual_webhook")
        sensor.tick()
        sensor.tick()

    first, second = received
    assert (first["partition"], first["verdict"], first["dagster_run"]) == ("sgd.yaml", "rejected", rejected.run_id)
    assert first["text"].startswith("rlqual: sgd.yaml with training.seed=1 is rejected. adam-state-change: ")
    assert first["run_dir"] == str(folder_of(rejected))
    assert (second["verdict"], second["run_dir"], second["overrides"]) == ("broken", None, None)
    assert "line 1: unknown key `<!channel>`" in second["cause"]
    assert "<" not in second["text"]
    assert "s3cr3t" not in repr(settings)


@pytest.mark.parametrize("status", [302, 404, 503])
def test_an_alert_outlasts_an_outage_holds_up_no_other_and_keeps_the_url_secret(tmp_path, instance, status):
    first, second = killed_runs(instance, 2)
    with webhook_server(status, 200, status) as (url, received):
        sensor = sensor_for(url, tmp_path, instance)
        sensor.tick()
        assert sensor.said == f"1 alert waiting for RLQUAL_WEBHOOK_URL: it answered with status {status}."
        with pytest.raises(RlqualError, match=f"{status}") as caught:
            sensor.tick()
        sensor.tick()
        sensor.tick()
    assert [alert["dagster_run"] for alert in received] == [first, second, first, first]
    assert received[0]["cause"] == "Its process died."
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value)) + sensor.cursor


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(tmp_path, instance, monkeypatch, as_date):
    first, second = killed_runs(instance, 2)
    later = time.time() + 600
    with webhook_server(429, retry_after=formatdate(later, usegmt=True) if as_date else "600") as (url, received):
        sensor = sensor_for(url, tmp_path, instance)
        sensor.tick()
        monkeypatch.setattr(time, "time", lambda: later - 100)
        with pytest.raises(RlqualError, match="asked to wait"):
            sensor.tick()
        monkeypatch.setattr(time, "time", lambda: later + 100)
        sensor.tick()
    assert [alert["dagster_run"] for alert in received] == [first, first, second]


def test_a_silent_endpoint_costs_a_tick_one_timeout_past_its_budget_and_no_alert(tmp_path, instance, monkeypatch):
    runs = killed_runs(instance, 5)
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as silent:
        patch.setattr(webhook, "_TIMEOUT_SECONDS", 0.05)
        patch.setattr(webhook, "_TICK_SECONDS", 0.04)
        before = sensor_for(f"http://127.0.0.1:{silent.getsockname()[1]}/", tmp_path, instance)
        before.tick()
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert before.said == "5 alerts waiting for RLQUAL_WEBHOOK_URL: it could not be reached (TimeoutError)."

    with webhook_server() as (url, received):
        after = sensor_for(url, tmp_path, instance)
        after.cursor = before.cursor
        after.tick()
    assert [alert["dagster_run"] for alert in received] == runs


def test_the_cursor_of_dagsters_failure_sensor_is_carried_on(tmp_path, instance):
    _, new = killed_runs(instance, 2)
    told = instance.fetch_run_status_changes(dg.DagsterEventType.RUN_FAILURE, 1, ascending=True).records[0]
    with webhook_server() as (url, received):
        sensor = sensor_for(url, tmp_path, instance)
        sensor.cursor = f'{{"__class__": "RunStatusSensorCursor", "record_id": {told.storage_id}}}'
        sensor.tick()
    assert [alert["dagster_run"] for alert in received] == [new]
