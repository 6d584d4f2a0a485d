"""Serves Dagster on loopback, behind a token, until this process is asked to stop."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from importlib import resources
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import dagster as dg

from rlqual.errors import InputError, RlqualError
from rlqual.files import write_atomically
from rlqual.pipelines.interrupts import Interrupts
from rlqual.pipelines.standing import ledger
from rlqual.pipelines.standing.settings import Settings
from rlqual.pipelines.standing.subjects import own_partitions
from rlqual.pipelines.standing.web import take_token
from rlqual.report.phrases import line
from rlqual.workers.supervisor import describe_exit, end_session

HOST = "127.0.0.1"
_POLL_SECONDS = 2.0
_LOCATIONS = """{ workspaceOrError { ... on Workspace { locationEntries {
    locationOrLoadError { ... on PythonError { message } } } } } }"""
_RELOAD = "mutation { reloadWorkspace { __typename } }"
_TERMINATE = "mutation($ids: [String!]!) { terminateRuns(runIds: $ids) { __typename } }"
STOP_SECONDS = 60.0
_LOCATION = "rlqual.pipelines.definitions"


def serve(settings: Settings, port: int, say: Callable[[str], None]) -> None:
    home, token = settings.runs / ".dagster", take_token()
    ask = partial(_ask, port, token)
    with (
        suppress(KeyboardInterrupt),
        Interrupts() as interrupts,
        _listen(port) as listener,
        own_instance(home) as instance,
        Services(replace(settings, report_links=True), home) as services,
    ):
        ledger.fail_abandoned_runs(instance)
        partitions = own_partitions(settings.recipes)
        say(f"Starting Dagster. Its state and log are in {home}.")
        try:
            services.start(listener, token)
            _await_start(services, ask)
            say(f"Recipes and checks in {settings.recipes}: {', '.join(partitions) or 'none'}.")
            say(f"Serving http://{HOST}:{port}/?token={quote(token, safe='')} until Ctrl-C.")
            while True:
                services.pause(_POLL_SECONDS)
                with suppress(OSError):
                    if (found := own_partitions(settings.recipes)) != partitions and ask(_RELOAD):
                        partitions = found
                        say(f"Recipes and checks are now: {', '.join(partitions) or 'none'}.")
        finally:
            interrupts.hold()
            _terminate_runs(instance, ask, say)


def _listen(port: int) -> socket.socket:
    """From the start, so that no other user takes the port and is sent the token."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(f"--port {port}: {os.strerror(error.errno or 0)}. Choose another port.") from None


@contextmanager
def own_instance(home: Path) -> Iterator[dg.DagsterInstance]:
    """Holds the home, as two daemons on one would launch every run twice. Its databases are for this user alone."""
    config = home / "dagster.yaml"
    try:
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)
        lock = (home / "server.lock").open("a")
    except OSError as error:
        raise InputError(f"{home}: cannot be written: {error.strerror}. Choose another folder with --runs.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{home}: another `rlqual ui` is using it. Stop that one, or use other --runs.") from None
        if not config.exists():
            write_atomically(config, resources.files(__package__).joinpath(config.name).read_bytes())
        try:
            instance = dg.DagsterInstance.from_config(str(home))
        except Exception as error:  # Dagster has no one type for what an edit can break
            raise InputError(f"{config}: {line(error, 400)} Mend the file, or delete it to get rlqual's.") from None
        with instance:
            yield instance


def _await_start(services: "Services", ask: Callable[..., Any]) -> None:
    while not (answer := ask(_LOCATIONS)):
        services.pause(0.3)
    for entry in answer["workspaceOrError"].get("locationEntries", []):
        if problem := (entry["locationOrLoadError"] or {}).get("message"):
            raise RlqualError(f"Dagster could not load the definitions: {problem.strip()} See {services.log}.")


def _terminate_runs(instance: dg.DagsterInstance, ask: Callable[..., Any], say: Callable[[str], None]) -> None:
    """Each signs what it has, and can be re-executed later. Queued runs wait for the next start."""
    deadline = time.monotonic() + STOP_SECONDS
    asked: set[str] = set()
    while (runs := instance.get_runs(dg.RunsFilter(statuses=ledger.RUNNING))) and time.monotonic() < deadline:
        if new := [run.run_id for run in runs if run.run_id not in asked and run.status.value == "STARTED"]:
            say(f"Stopping {len(new)} run(s). Each is signed as far as it got.")
            if not ask(_TERMINATE, ids=new):
                return
            asked.update(new)
        time.sleep(0.3)


def _ask(port: int, token: str, query: str, **variables: Any) -> Any:
    """None while the server does not answer. A proxy in the environment is not for loopback."""
    body = json.dumps({"query": query, "variables": variables}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    request = urllib.request.Request(f"http://{HOST}:{port}/graphql", body, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response).get("data")
    except (OSError, HTTPException, ValueError):
        return None


class Services(ExitStack):
    """Dagster's three processes: code server, daemon and web app. Only the web app has a port."""

    def __init__(self, settings: Settings, home: Path) -> None:
        super().__init__()
        self.log = home / "server.log"
        dagster = {"DAGSTER_HOME": str(home), "DAGSTER_DISABLE_TELEMETRY": "1"}  # also with an edited dagster.yaml
        self._environment = {**os.environ, **settings.to_environment(), **dagster}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        with suppress(FileNotFoundError):
            self.log.replace(self.log.with_suffix(".previous.log"))
        self._private = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rlqual-")))
        return self

    def start(self, listener: socket.socket, token: str) -> None:
        code, workspace, token_file = (self._private / name for name in ("code", "workspace.yaml", "token"))
        location = {"grpc_server": {"socket": str(code), "location_name": _LOCATION}}
        workspace.write_text(json.dumps({"load_from": [location]}))
        token_file.write_text(token)
        quiet = "--log-level", "warning"
        names = "--module-name", _LOCATION, "--location-name", _LOCATION
        self._start("code server", "dagster", "code-server", "start", "--socket", code, *names, *quiet)
        while not code.exists():
            self.pause(0.1)
        self._start("daemon", "dagster._daemon", "run", "--workspace", workspace, *quiet)
        port = listener.fileno()
        self._start("web server", f"{__package__}.web", workspace, port, token_file, descriptors=(port,))
        listener.close()  # if the web server dies, requests now fail at once

    def pause(self, seconds: float) -> None:
        """Raises if a process has ended."""
        time.sleep(seconds)
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise RlqualError(f"Dagster's {name} {describe_exit(process.returncode)}. See {self.log}.")

    def _start(self, name: str, *words: object, descriptors: tuple[int, ...] = ()) -> None:
        """In a session of its own, so that Ctrl-C reaches `rlqual ui` alone, which ends the runs first."""
        tether = [sys.executable, "-P", "-m", f"{__package__}.tether", str(os.getpid()), str(self._private)]
        with self.log.open("ab") as output:
            self._processes[name] = subprocess.Popen(
                [*tether, *map(str, words)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.callback(_stop, self._processes[name])


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    end_session(process.pid)
    process.wait()
