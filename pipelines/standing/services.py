"""Dagster's three processes: code server, daemon and web app. Only the web app has a port."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from rlqual.errors import RlqualError
from rlqual.pipelines.standing.settings import Settings
from rlqual.workers.supervisor import describe_exit, end_session

STOP_SECONDS = 60.0
_LOCATION = "rlqual.pipelines.definitions"


class Services(ExitStack):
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
