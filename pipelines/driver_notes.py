"""What a driver keeps in a run folder for itself, outside the receipt: who is at work, locks, and spare disk."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlqual.errors import InputError
from rlqual.evidence.codec import DamagedEvidence, read_record, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.gates.result import Breakage
from rlqual.receipts import RECEIPT

_RESERVE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Driver:
    """The process that is working on an unfinished run."""

    host: str
    pid: int
    started: float


def home(folder: RunFolder) -> Path:
    return folder.checkpoints(".driver")  # no arm's name begins with a dot


def keep_reserve(folder: RunFolder) -> None:
    """So that a receipt still fits when the run has filled the disk."""
    (home(folder) / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))


def release_reserve(folder: RunFolder) -> None:
    (home(folder) / "reserve").unlink(missing_ok=True)


def mark_unfinished(folder: RunFolder) -> None:
    write_record(_marker(folder), Driver(socket.gethostname(), os.getpid(), start_time(os.getpid())))


def mark_finished(folder: RunFolder) -> None:
    _marker(folder).unlink(missing_ok=True)


def why_unfinished(folder: RunFolder) -> Breakage | None:
    """None for a run that got its receipt."""
    if (folder.path / RECEIPT).exists() or not _marker(folder).exists():
        return None
    try:
        driver = read_record(_marker(folder), Driver)
    except DamagedEvidence:
        return Breakage("the run did not finish, and has no receipt")
    who = f"its driver (process {driver.pid} on {driver.host})"
    if driver.host != socket.gethostname():
        return Breakage(f"the run has no receipt: {who} died, or is still running there", "still running")
    if is_running(driver.pid, driver.started):
        return Breakage(f"the run has not finished: {who} is still running", "still running")
    return Breakage(f"the run has no receipt: {who} died before the end")


@contextmanager
def exclusively(folder: RunFolder, arm: str) -> Iterator[None]:
    """A retry must not take a phase that is running for a broken one."""
    home(folder).mkdir(parents=True, exist_ok=True)
    with (home(folder) / f"{arm}.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is a file system without locks
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"{folder.path}: another process is running the arm `{arm}`. Wait for it.") from None
        yield


def is_running(pid: int, started: float) -> bool:
    """The start time tells a process from a later one with its number."""
    return abs(start_time(pid) - started) < 2


def start_time(pid: int) -> float:
    """0 for a process that has ended."""
    try:
        process = psutil.Process(pid)
        return 0.0 if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except (psutil.Error, ValueError, OverflowError):
        return 0.0


def _marker(folder: RunFolder) -> Path:
    return home(folder) / "unfinished.json"
