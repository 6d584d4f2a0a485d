"""A run folder as its driver holds it: claiming one, and the notes that say who is at work there."""

import errno
import fcntl
import itertools
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

from rlqual.errors import InputError
from rlqual.evidence.codec import DamagedEvidence, Record, read_record, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import RunHeader
from rlqual.gates.result import Breakage
from rlqual.receipts import RECEIPT

ATTEMPTS = "attempts"
GATES = "gates.json"
_RESERVE_BYTES = 8 * 2**20  # so that a receipt still fits when the run has filled the disk


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_header(folder: RunFolder) -> RunHeader:
    return read_record(folder.header, RunHeader)


def read_or_none(path: Path, kind: type[Record]) -> Record | None:
    """None for a record that is missing or damaged."""
    with suppress(DamagedEvidence):
        return read_record(path, kind)
    return None


def packet_copy(folder: RunFolder, arm: str) -> Path:
    return folder.plan(arm).with_name("packet")


def model_files_record(folder: RunFolder, arm: str) -> Path:
    return folder.plan(arm).with_name("model-files.json")


def holds_a_run(folder: RunFolder) -> bool:
    """A run that died before its header was written still has its driver's notes."""
    return folder.header.exists() or driver_home(folder).exists() or any(folder.path.glob("evidence/*/plan.json"))


def check_free(out: Path | None) -> None:
    """Refuses an unusable `--out` early; `create` decides."""
    try:
        if out is None or not os.path.lexists(out):
            return
        if not out.is_dir():
            raise InputError(f"--out {out}: this is not a folder. Name a new folder.")
        held = [entry.name for entry in out.iterdir() if entry.name != "lost+found"]
    except OSError as error:
        raise InputError(f"--out {out}: cannot be read: {error.strerror}. Name another folder.") from None
    if held:
        what = "already holds a run" if {"run.json", "checkpoints"} & set(held) else "is not empty"
        raise InputError(f"--out {out}: {what}, and nothing is ever overwritten. Name a new folder.")


def create(out: Path | None, header: RunHeader) -> RunFolder:
    """Claims `out`, or a new folder under runs/. Of several drivers that want one folder, one gets it."""
    check_free(out)
    name = re.sub(r"[^\w.-]+", "-", header.name)[:60]
    folder = RunFolder(out or Path("runs", f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(2)}"))
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        try:
            driver_home(folder).parent.mkdir()
        except FileExistsError:
            raise InputError(
                f"--out {folder.path}: already holds a run, begun a moment ago. Name a new folder."
            ) from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    with filling(folder):
        mark_unfinished(folder)
        write_record(folder.header, header)
        (driver_home(folder) / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
    return folder


@contextmanager
def filling(folder: RunFolder) -> Iterator[None]:
    """For the first writes to a claimed folder. If they fail or are interrupted, the folder is free again."""
    try:
        yield
    except BaseException as error:
        folder.header.unlink(missing_ok=True)
        for name in ("evidence", "checkpoints"):
            shutil.rmtree(folder.path / name, ignore_errors=True)
        if isinstance(error, OSError):
            raise _unwritable(folder, error) from None
        raise


def _unwritable(folder: RunFolder, error: OSError) -> InputError:
    return InputError(f"{folder.path}: cannot be written: {error.strerror}. Choose another with --out.")


def unused(parent: Path, name: str) -> Path:
    """`name-1`, or the first like it that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    return next(path for number in itertools.count(1) if not (path := parent / f"{name}-{number}").exists())


@dataclass(frozen=True)
class Driver:
    """The process that is working on an unfinished run."""

    host: str
    pid: int
    started: float


def driver_home(folder: RunFolder) -> Path:
    """Of what a driver keeps for itself, outside the receipt: who is at work, locks, and spare disk."""
    return folder.checkpoints(".driver")  # no arm's name begins with a dot


def release_reserve(folder: RunFolder) -> None:
    (driver_home(folder) / "reserve").unlink(missing_ok=True)


def mark_unfinished(folder: RunFolder) -> None:
    write_record(_marker(folder), Driver(socket.gethostname(), os.getpid(), start_time(os.getpid())))


def mark_finished(folder: RunFolder) -> None:
    _marker(folder).unlink(missing_ok=True)


def why_unfinished(folder: RunFolder) -> Breakage | None:
    """None for a run that got its receipt."""
    if (folder.path / RECEIPT).exists() or not _marker(folder).exists():
        return None
    driver = read_or_none(_marker(folder), Driver)
    if driver is None:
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
    driver_home(folder).mkdir(parents=True, exist_ok=True)
    with (driver_home(folder) / f"{arm}.lock").open("a") as file:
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
    return driver_home(folder) / "unfinished.json"
