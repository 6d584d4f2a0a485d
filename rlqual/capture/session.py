"""What `rlqual check` tells a script's processes, and what they tell it apart from evidence."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from rlqual.capture import JOIN_SECONDS, REPLAY_TOKENS, SESSION_VARIABLE
from rlqual.evidence.codec import read_record, write_record
from rlqual.evidence.records import BreakKind, Outcome
from rlqual.redaction import redact
from rlqual.reference.registry import adopt

PROGRESS = "progress.log"
GAVE_UP = "gave-up"
ERRORS = "error-*.json"  # outcomes in the scratch folder; the first by name is the earliest


@dataclass(frozen=True)
class Options:
    """The user's flags."""

    updates: int | None = None
    split_after: int | None = None
    deterministic: bool | None = None  # None: it is measured
    random_reward: bool = False
    heldout: list[dict[str, Any]] = field(default_factory=list)  # a packet's rows: `prompt`, and the other fields
    own_model: bool = False
    replay_tokens: int = REPLAY_TOKENS
    join_seconds: float = JOIN_SECONDS


@dataclass(frozen=True)
class Session:
    """One phase of a check. The session's file lies in its scratch folder."""

    phase: str
    evidence: str  # the arm's folder, which holds one folder per phase
    checkpoints: str
    scratch: str
    driver_host: str
    driver_pid: int
    options: Options
    run: str = ""  # the run folder
    journal: str = ""  # the folder for what the script touches
    reference: tuple[str, str] | None = None  # the path and digest of the user's own formulas
    snapshots: str | None = None  # where they go, if this phase is to be replayed
    quick: bool = False  # no phase follows
    launched: float = 0.0  # the driver's clock

    @classmethod
    def current(cls) -> "Session":
        session = read_record(Path(os.environ[SESSION_VARIABLE]), cls)
        if session.reference:
            adopt(Path(session.reference[0]), session.reference[1])
        return session

    def folder(self, phase: str | None = None) -> Path:
        return Path(self.evidence, phase or self.phase)

    def say(self, text: str) -> None:
        with suppress(OSError), Path(self.scratch, PROGRESS).open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")


def report_error(text: str, kind: BreakKind) -> None:
    file = Path(os.environ[SESSION_VARIABLE]).with_name(ERRORS.replace("*", f"{time.time_ns()}-{os.getpid()}"))
    with suppress(OSError):
        write_record(file, Outcome("broken", redact(text).encode(errors="replace").decode(), kind=kind))


def give_up(reason: str, kind: BreakKind = "error") -> NoReturn:
    report_error(reason, kind)
    with suppress(OSError):
        Path(os.environ[SESSION_VARIABLE]).with_name(GAVE_UP).touch()
    leave(1)


def leave(status: int) -> NoReturn:
    """Ends the process so that no `finally` or exit handler gets to save or upload a half-trained model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
