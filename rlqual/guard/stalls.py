"""Tells when a phase has made no progress for long, and where its processes stand."""

import faulthandler
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rlqual.guard.places import is_installed

STALL_SECONDS = 3600.0
_SIGNAL = signal.SIGURG  # which does nothing to a process that does not expect it
_ASKED = "stacks-wanted"


class Stall:
    """`marks` returns something that changes whenever there is progress."""

    def __init__(self, seconds: float, marks: Callable[[], object]) -> None:
        self.seconds, self._marks = seconds, marks
        self._last, self._since, self._looked = marks(), time.monotonic(), 0.0

    def is_over(self) -> bool:
        if (now := time.monotonic()) - self._looked > 0.5:
            self._looked = now
            if (marks := self._marks()) != self._last:
                self._last, self._since = marks, now
        return self._looked - self._since > self.seconds


def written(folder: Path) -> object:
    """Changes when a worker adds a record to the phase's folder."""
    with suppress(OSError):
        return {entry.name: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    return None


def offer_stack(folder: Path, remote: bool = False) -> None:
    """A signal is answered even while native code holds the interpreter. A `remote` process sends it to itself."""
    folder.mkdir(parents=True, exist_ok=True)
    file = os.open(folder / f"stack-{os.uname().nodename}-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(_SIGNAL, file, all_threads=True)

    def await_request() -> None:
        while not (folder / _ASKED).exists():
            time.sleep(0.5)
        os.kill(os.getpid(), _SIGNAL)

    if remote:
        threading.Thread(target=await_request, daemon=True).start()


def take_stacks(folder: Path) -> tuple[str, str]:
    """A few words on where it hung, and every process's stack."""
    files = sorted(folder.glob("stack-*"))
    with suppress(OSError):
        (folder / _ASKED).touch()
    for file in files:
        host, _, pid = file.name.removeprefix("stack-").rpartition("-")
        if host == os.uname().nodename:
            with suppress(OSError):
                os.kill(int(pid), _SIGNAL)
    time.sleep(1)
    stacks = "".join(f"{file.name}:\n{text}\n" for file in files if (text := file.read_text(errors="replace")))
    # A process's main thread is its last.
    mains = [part.rpartition("(most recent call first)")[2] for part in re.split(r"(?m)^stack-", stacks)]
    frames = re.findall(r'File "([^<].*)", line (\d+) in (.+)', "".join(mains))
    where = [frame for frame in frames if not is_installed(frame[0])] or frames
    return "".join(f" It hung in {Path(file).name}, line {line}, in {name}." for file, line, name in where[:1]), stacks
