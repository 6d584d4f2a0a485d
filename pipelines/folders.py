"""Making a run folder, and the driver's own notes in it, which lie outside the receipt."""

import errno
import fcntl
import itertools
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

from rlqual.errors import InputError
from rlqual.evidence.codec import DamagedEvidence, read_record, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import RunHeader
from rlqual.receipts import RECEIPT

ATTEMPTS = "attempts"
_RESERVE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Driver:
    """The process that is working on an unfinished run."""

    host: str
    pid: int
    started: float


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def notes(folder: RunFolder) -> Path:
    return folder.checkpoints(".driver")  # no arm's name begins with a dot


def packet_copy(folder: RunFolder, arm: str) -> Path:
    return folder.plan(arm).with_name("packet")


def model_files_record(folder: RunFolder, arm: str) -> Path:
    return folder.plan(arm).with_name("model-files.json")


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
            notes(folder).parent.mkdir()
        except FileExistsError:
            raise InputError(
                f"--out {folder.path}: already holds a run, begun a moment ago. Name a new folder."
            ) from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    with filling(folder):
        mark_unfinished(folder)
        write_record(folder.header, header)
        # Kept back, so that a receipt still fits when the run has filled the disk.
        (notes(folder) / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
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


def release_reserve(folder: RunFolder) -> None:
    (notes(folder) / "reserve").unlink(missing_ok=True)


def mark_unfinished(folder: RunFolder) -> None:
    write_record(notes(folder) / "unfinished.json", Driver(socket.gethostname(), os.getpid(), _start_time(os.getpid())))


def mark_finished(folder: RunFolder) -> None:
    (notes(folder) / "unfinished.json").unlink(missing_ok=True)


def why_unfinished(folder: RunFolder) -> str | None:
    """None for a run that got its receipt."""
    marker = notes(folder) / "unfinished.json"
    if (folder.path / RECEIPT).exists() or not marker.exists():
        return None
    try:
        driver = read_record(marker, Driver)
    except DamagedEvidence:
        return "the run did not finish, and has no receipt"
    who = f"its driver (process {driver.pid} on {driver.host})"
    if driver.host != socket.gethostname():
        return f"the run has no receipt: {who} died, or is still running there"
    if abs(_start_time(driver.pid) - driver.started) < 2:
        return f"the run has not finished: {who} is still running"
    return f"the run has no receipt: {who} died before the end"


@contextmanager
def exclusively(folder: RunFolder, arm: str) -> Iterator[None]:
    """A retry must not take a phase that is running for a broken one."""
    notes(folder).mkdir(parents=True, exist_ok=True)
    with (notes(folder) / f"{arm}.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is a file system without locks
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"{folder.path}: another process is running the arm `{arm}`. Wait for it.") from None
        yield


def unused(parent: Path, name: str) -> Path:
    """`name-1`, or the first like it that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    return next(path for number in itertools.count(1) if not (path := parent / f"{name}-{number}").exists())


def _start_time(pid: int) -> float:
    try:
        process = psutil.Process(pid)
        return 0.0 if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except (psutil.Error, ValueError, OverflowError):
        return 0.0
