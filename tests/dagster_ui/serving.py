"""A real `rlqual ui`."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import dagster as dg
import psutil

from tests.support.processes import is_alive
from tests.support.runs import shared_key

PATIENCE = 900  # seconds


class Server:
    def __init__(self, process, folder, port):
        self.process, self.folder, self.url = process, folder, f"http://127.0.0.1:{port}"
        self._family = set()

    @property
    def said(self):
        return (self.folder / "ui.log").read_text()

    @property
    def address(self):
        """With the token."""
        return re.search(r"Serving (\S+)", self.said)[1]

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert self.process.poll() is None, self.said
            assert time.monotonic() < deadline, self.said
            time.sleep(0.5)
        self.family()
        return found

    def runs(self, *statuses, **tags):
        """The newest first."""
        with dg.DagsterInstance.from_config(str(self.folder / "runs" / ".dagster")) as instance:
            wanted = [dg.DagsterRunStatus(status) for status in statuses] or None
            return instance.get_runs(dg.RunsFilter(statuses=wanted, tags={f"dagster/{k}": v for k, v in tags.items()}))

    def ended_run(self, **tags):
        return self.wait_for(lambda: self.runs("SUCCESS", "FAILURE", "CANCELED", **tags))[-1]

    def family(self):
        with suppress(psutil.NoSuchProcess):
            self._family |= {parent := psutil.Process(self.process.pid), *parent.children(recursive=True)}
        return self._family

    def stop(self, how=signal.SIGINT):
        """Its exit status, once no process of it is left. The signal goes to `rlqual ui`, also under a wrapper."""
        alive = [one for one in self.family() if is_alive(one)]
        next(one for one in alive if one.cmdline()[:4] == [sys.executable, "-m", "rlqual", "ui"]).send_signal(how)
        status = self.process.wait(PATIENCE)
        _, left = psutil.wait_procs(alive, timeout=1)
        deadline = time.monotonic() + 120
        while (left := list(filter(is_alive, left))) and time.monotonic() < deadline:
            time.sleep(0.5)
        assert not [one.cmdline() for one in left]
        return status


@contextmanager
def serving(folder, *flags, wrap=lambda *command: command, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = wrap(sys.executable, "-m", "rlqual", "ui", "--port", str(port), "--key", str(shared_key().path), *flags)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RLQUAL_")}
    with (folder / "ui.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=inherited | variables, stdout=log, stderr=log)
    server = Server(process, folder, port)
    try:
        server.wait_for(lambda: "Serving" in server.said)
        yield server
    finally:
        for one in filter(is_alive, server.family()):
            with suppress(psutil.NoSuchProcess):
                one.kill()
        process.wait()
