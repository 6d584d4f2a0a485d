"""Finding and ending every process that a checked command started."""

import signal
import subprocess
import time
from contextlib import suppress

import psutil

from rlqual.capture import SESSION_VARIABLE
from rlqual.workers.supervisor import end_session


def family(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    try:
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)] if process.returncode is None else []
    except psutil.Error:
        return []


def end_family(process: subprocess.Popen[bytes], session_file: str) -> None:
    """torchrun gives each worker a session of its own. One that outlives it is known by this phase's variable."""
    members = family(process)
    for other in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if other.environ().get(SESSION_VARIABLE) == session_file:
                members.append(other)
    for member in members:
        with suppress(psutil.Error):
            member.send_signal(signal.SIGKILL)
    end_session(process.pid)
    process.wait()
    deadline = time.monotonic() + 30  # the next phase needs their ports and GPU memory
    while any(map(_is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
