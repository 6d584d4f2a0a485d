"""A deployment of the definitions in this process, on the tests' fork server."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import dagster as dg

from rlqual.pipelines.standing import Settings, definitions
from tests.support.runs import model_folder, shared_key, shared_launcher

JOB = "rlqual_qualify"
REPLAYED = f"""\
model: {{name: {model_folder()}}}
reward: letter-share
sampling: {{samples_per_prompt: 4, max_new_tokens: 8}}
optimizer: {{lr: 1e-3}}
"""
RECIPE = REPLAYED + "training: {updates: 2, split_after: 1, prompts_per_update: 2, replay: false}\n"
FAULTY = RECIPE.replace("lr: 1e-3", "name: sgd, lr: 1e-3")


def fork_launcher(recipe):
    return contextlib.nullcontext(shared_launcher())


def settings_in(folder, files=(), **chosen):
    recipes = folder / "recipes"
    recipes.mkdir(parents=True, exist_ok=True)
    for name, text in dict(files).items():
        (recipes / name).write_text(text)
    defaults = {"key": shared_key().path, "launcher": fork_launcher, "webhook_url": None}
    return Settings(recipes=recipes, runs=folder / "runs", **defaults | chosen)


def qualify(settings, instance, partition, overrides=None, only=None):
    """The job's result, under Dagster's plain executor, as a team's own job would have."""
    return (
        definitions(settings)
        .resolve_job_def(JOB)
        .execute_in_process(
            {"ops": {"rlqual__packet": {"config": overrides}}} if overrides else None,
            instance=instance,
            partition_key=partition,
            raise_on_error=False,
            asset_selection=[dg.AssetKey(["rlqual", name]) for name in only] if only else None,
        )
    )


def made(result):
    """Metadata by asset, of those that materialized."""
    found = (event.event_specific_data.materialization for event in result.all_events if event.is_step_materialization)
    return {one.asset_key.path[-1]: {name: item.value for name, item in one.metadata.items()} for one in found}


def checks(result):
    return {check.check_name: check for check in result.get_asset_check_evaluations()}


def failures(result):
    """The message by step."""
    found = {event.step_key: event.step_failure_data for event in result.all_events if event.is_step_failure}
    return {
        step.removeprefix("rlqual__"): data.user_failure_data.description if data.user_failure_data else str(data.error)
        for step, data in found.items()
    }


def folder_of(result):
    return Path(made(result)["packet"]["run_dir"])


def saved_gates(folder):
    return json.loads((folder / "gates.json").read_text())


class Sensor:
    def __init__(self, settings, instance, name="rlqual_on_change"):
        self.definitions, self.instance, self.name = definitions(settings), instance, name
        self.cursor = self.said = None

    def tick(self):
        """Why each partition is requested."""
        with dg.build_sensor_context(self.instance, self.cursor, definitions=self.definitions) as context:
            result = self.definitions.resolve_sensor_def(self.name).evaluate_tick(context)
        self.cursor, self.said = result.cursor, result.skip_message
        return {request.partition_key: request.tags["rlqual/why"] for request in result.run_requests}


def job_in(folder):
    """For `dg.execute_job`, which runs it under the job's own executor."""
    return definitions(settings_in(Path(folder))).resolve_job_def(JOB)


@contextlib.contextmanager
def webhook_server(*statuses, retry_after=""):
    """(its URL, the documents that it has received). It answers with `statuses` in turn, then with 200."""
    received, answers = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(next(answers, 200))
            self.send_header("Location", "/elsewhere")
            self.send_header("Retry-After", retry_after)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook/s3cr3t-path", received
        finally:
            server.shutdown()
