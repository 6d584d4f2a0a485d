import socket
import traceback

import dagster as dg
import pytest

from rlqual.errors import RlqualError
from rlqual.pipelines.standing import definitions, webhook
from tests.dagster_ui.support import FAULTY, folder_of, qualify, settings_in, webhook_server


@pytest.fixture(autouse=True)
def _no_pauses_or_proxy(monkeypatch):
    monkeypatch.setattr(webhook, "_PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def notify(settings, instance, result):
    event = result.get_run_failure_event()
    context = dg.build_run_status_sensor_context("rlqual_webhook", event, instance, result.dagster_run)
    definitions(settings).resolve_sensor_def("rlqual_webhook")(context.for_run_failure())


def test_rejected_and_broken_runs_are_posted_and_other_jobs_are_not(tmp_path, instance):
    @dg.asset
    def theirs():
        raise ValueError

    with webhook_server() as (url, received):
        settings = settings_in(tmp_path, {"sgd.yaml": FAULTY, "typo.yaml": "<!channel>: 1\nmodel: {}"}, webhook_url=url)
        rejected = qualify(settings, instance, "sgd.yaml")
        notify(settings, instance, rejected)
        notify(settings, instance, qualify(settings, instance, "typo.yaml"))
        notify(settings, instance, dg.materialize([theirs], instance=instance, raise_on_error=False))

    first, second = received
    assert (first["partition"], first["verdict"], first["dagster_run"]) == ("sgd.yaml", "rejected", rejected.run_id)
    assert first["cause"].startswith("adam-state-change: ")
    assert first["run_dir"] == str(folder_of(rejected))
    assert (second["verdict"], second["run_dir"]) == ("broken", None)
    assert "line 1: unknown key `<!channel>`" in second["cause"]
    assert "<" not in second["text"]
    assert "s3cr3t" not in repr(settings)


def test_a_passing_error_is_tried_again():
    with webhook_server(503, 429) as (url, received):
        webhook.post(url, {"a": 1})
    assert received == [{"a": 1}] * 3


@pytest.mark.parametrize(("statuses", "attempts"), [((404,), 1), ((302,), 1), ((500, 500, 500), 3)])
def test_a_failed_delivery_is_an_error_that_keeps_the_url_secret(statuses, attempts):
    with webhook_server(*statuses) as (url, received), pytest.raises(RlqualError, match=f"{statuses[0]}") as caught:
        webhook.post(url, {})
    assert len(received) == attempts
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_never_answers_does_not_hang_the_sensor(monkeypatch):
    monkeypatch.setattr(webhook, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(RlqualError, match="TimeoutError"):
        webhook.post(f"http://127.0.0.1:{silent.getsockname()[1]}/", {})
