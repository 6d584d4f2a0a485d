"""Runs Dagster's web server and daemon on loopback, until this process is asked to stop."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from importlib import resources
from pathlib import Path
from typing import Any

import dagster as dg

from rlqual.errors import InputError, RlqualError
from rlqual.files import write_atomically
from rlqual.pipelines.interrupts import Interrupts
from rlqual.pipelines.standing import ledger
from rlqual.pipelines.standing.partitions import own_partitions
from rlqual.pipelines.standing.settings import Settings
from rlqual.workers.supervisor import describe_exit, end_session

HOST = "127.0.0.1"
_POLL_SECONDS = 2.0
_STOP_SECONDS = 60.0
_LOCATIONS = """{ workspaceOrError { ... on Workspace { locationEntries {
    locationOrLoadError { ... on PythonError { message } } } } } }"""
_RELOAD = "mutation { reloadWorkspace { __typename } }"
_TERMINATE = "mutation($ids: [String!]!) { terminateRuns(runIds: $ids) { __typename } }"


def serve(settings: Settings, port: int, say: Callable[[str], None]) -> None:
    home = settings.runs / ".dagster"
    _require_free(port)
    with suppress(KeyboardInterrupt), Interrupts() as interrupts, _instance(home) as instance:
        ledger.fail_abandoned_runs(instance)
        partitions = own_partitions(settings.recipes)
        say(f"Starting Dagster. Its state and log are in {home}.")
        with _dagster(settings, home, port) as process:
            try:
                _await_start(process, port, home)
                say(f"Recipes and checks in {settings.recipes}: {', '.join(partitions) or 'none'}.")
                say(f"Serving http://{HOST}:{port}, until Ctrl-C.")
                while _pause(process, home, _POLL_SECONDS):
                    with suppress(OSError):
                        if (found := own_partitions(settings.recipes)) != partitions and _ask(port, _RELOAD):
                            partitions = found
                            say(f"Recipes and checks are now: {', '.join(partitions) or 'none'}.")
            finally:
                interrupts.hold()
                _terminate_runs(instance, port, say)


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"--port {port}: {os.strerror(error.errno or 0)}. Choose another port.") from None


@contextmanager
def _instance(home: Path) -> Iterator[dg.DagsterInstance]:
    """Holds the home, as two daemons on one would launch every run twice, and puts our dagster.yaml in force."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = (home / "server.lock").open("a")
    except OSError as error:
        raise InputError(f"{home}: cannot be written: {error.strerror}. Choose another folder with --runs.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{home}: another `rlqual ui` is using it. Stop that one, or use other --runs.") from None
        ours = resources.files(__package__).joinpath("dagster.yaml").read_bytes()
        write_atomically(home / "dagster.yaml", ours)
        with dg.DagsterInstance.from_config(str(home)) as instance:
            yield instance


@contextmanager
def _dagster(settings: Settings, home: Path, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """In a session of its own, so that Ctrl-C reaches this process alone, which ends the runs first."""
    command = [sys.executable, "-P", "-m", __package__ + ".tether", "dev", "--host", HOST, "--port", str(port)]
    command += ["--module-name", "rlqual.pipelines.definitions", "--log-level", "warning"]
    environment = {**os.environ, **settings.to_environment(), "DAGSTER_HOME": str(home)}
    log = home / "server.log"
    with suppress(FileNotFoundError):
        log.replace(log.with_suffix(".previous.log"))
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        end_session(process.pid)
        process.communicate()


def _pause(process: "subprocess.Popen[bytes]", home: Path, seconds: float) -> bool:
    time.sleep(seconds)
    if process.poll() is not None:
        raise RlqualError(f"Dagster {describe_exit(process.returncode)}. See {home / 'server.log'}.")
    return True


def _await_start(process: "subprocess.Popen[bytes]", port: int, home: Path) -> None:
    while not (answer := _ask(port, _LOCATIONS)):
        _pause(process, home, 0.3)
    for entry in answer["workspaceOrError"].get("locationEntries", []):
        if problem := (entry["locationOrLoadError"] or {}).get("message"):
            raise RlqualError(f"Dagster could not load the definitions: {problem.strip()} See {home / 'server.log'}.")


def _terminate_runs(instance: dg.DagsterInstance, port: int, say: Callable[[str], None]) -> None:
    """Each signs what it has, and can be re-executed later. Queued runs wait for the next start."""
    deadline = time.monotonic() + _STOP_SECONDS
    asked: set[str] = set()
    while (runs := instance.get_runs(dg.RunsFilter(statuses=ledger.RUNNING))) and time.monotonic() < deadline:
        if new := [run.run_id for run in runs if run.run_id not in asked and run.status.value == "STARTED"]:
            say(f"Stopping {len(new)} run(s). Each is signed as far as it got.")
            if not _ask(port, _TERMINATE, ids=new):
                return
            asked.update(new)
        time.sleep(0.3)


def _ask(port: int, query: str, **variables: Any) -> Any:
    """None while the server does not answer. A proxy in the environment is not for loopback."""
    body = json.dumps({"query": query, "variables": variables}).encode()
    request = urllib.request.Request(f"http://{HOST}:{port}/graphql", body, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response).get("data")
    except (OSError, HTTPException, ValueError):
        return None
