"""Making a run folder."""

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from rlqual.errors import InputError
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import RunHeader
from rlqual.pipelines import driver_notes

ATTEMPTS = "attempts"
GATES = "gates.json"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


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
            driver_notes.home(folder).parent.mkdir()
        except FileExistsError:
            raise InputError(
                f"--out {folder.path}: already holds a run, begun a moment ago. Name a new folder."
            ) from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    with filling(folder):
        driver_notes.mark_unfinished(folder)
        write_record(folder.header, header)
        driver_notes.keep_reserve(folder)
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
