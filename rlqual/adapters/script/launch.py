"""The driver's side of one phase: starts the command, follows it, and leaves none of its processes behind."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import psutil

from rlqual.adapters.causes import UNOBSERVED
from rlqual.adapters.script.command import ignoring_flag, is_python, note_command
from rlqual.adapters.script.hooks import HOOKED, NO_TRACKERS, STARTUP
from rlqual.capture import SESSION_VARIABLE
from rlqual.capture.session import ERRORS, GAVE_UP, Session
from rlqual.evidence.codec import DamagedEvidence, read_record, write_record
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.records import Outcome, Start
from rlqual.guard import shims, stalls
from rlqual.guard.journal import Journal
from rlqual.guard.keeper import Keeper
from rlqual.receipts.keys import environment_without_key
from rlqual.redaction import redact
from rlqual.workers import logs
from rlqual.workers.supervisor import POLL_SECONDS, describe_exit, end_session

_SHOWN_LINES = 25
_AFTERMATH_SECONDS = 60
_LEAVING_SECONDS = 15
_READ_BYTES = 256 * 1024


def run_command(
    command: Sequence[str],
    session: Session,
    timeout: float | None,
    stall_seconds: float,
    progress: Callable[[str], None],
) -> Outcome:
    scratch, started = Path(session.scratch), time.monotonic()
    session_file, output = scratch / "session.json", scratch / "script.log"
    write_record(session_file, session)
    session.folder().mkdir(parents=True, exist_ok=True)
    # The raw output has no name, so a driver that is killed leaves no secret in the run folder.
    with tempfile.TemporaryFile(dir=scratch) as log, ExitStack() as afterwards:
        keeper, stacks = Keeper(Path(session.journal), Path(session.run)), ""
        afterwards.callback(keeper.restore)
        note_command(command, Journal(Path(session.journal)), keeper)
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_environment(session_file) | {"PATH": shims.write_shims(scratch / "bin", session.journal, session.run)},
            start_new_session=True,
        )
        try:
            stall = stalls.Stall(stall_seconds, lambda: _marks(session, log))
            stopped = _follow(process, session, timeout, stall, logs.ProgressReader(scratch, progress))
        except TimeoutError as error:
            where, stacks = stalls.take_stacks(scratch)
            stopped = f"{error}.{where}"
        finally:
            _end_family(process, str(session_file))
            printed = redact(logs.tail(log, _READ_BYTES), command)
            log.truncate(0)  # on a full disk, this makes room for the end of it
            with suppress(OSError):
                output.write_text(printed, encoding="utf-8")
            logs.keep_output(session.folder(), [output], stacks)
    seconds = round(time.monotonic() - started, 3)
    if _is_complete(session):
        return Outcome("finished", "", seconds)
    lines = [line for line in printed.replace("\r", "\n").splitlines() if line.strip()]
    if lines and (stopped or process.returncode):
        progress("\n".join(["the script's output ends:", *(f"    {line[:400]}" for line in lines[-_SHOWN_LINES:])]))
    ended = Outcome("broken", stopped) if stopped else _why_ended(session, process.returncode, lines)
    reason = ended.reason if ended.reason.endswith("?") else f"{ended.reason.rstrip('.')}."
    where = f" Its output is in {session.phase}/{logs.OUTPUT}." if lines or stacks else ""
    return Outcome("broken", redact(reason + where, command), seconds, ended.kind)


def _environment(session_file: Path) -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
    ours = {SESSION_VARIABLE: str(session_file), "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    return environment_without_key() | NO_TRACKERS | ours


def _follow(
    process: subprocess.Popen[bytes],
    session: Session,
    timeout: float | None,
    stall: stalls.Stall,
    progress: logs.ProgressReader,
) -> str:
    """Until the phase is over. Returns why the command had to be stopped, if it had, or raises TimeoutError."""
    started = time.monotonic()
    try:
        while process.poll() is None and not _is_complete(session):
            progress.relay()
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"the script ran past --timeout ({timeout:g} s), {_how_far(session)}")
            if stall.is_over():
                limit = f"{stall.seconds:g} s (--stall-seconds)"
                raise TimeoutError(f"the script made no progress for {limit}, {_how_far(session)}")
            if not Path(session.scratch, HOOKED).exists() and _runs_unhooked(process):
                return (
                    "the command starts Python without the PYTHONPATH by which the check observes it, so it was "
                    "stopped. Extend the variable (PYTHONPATH=src:$PYTHONPATH), and use none of -E, -I and -S"
                )
            if time.monotonic() - started > session.options.join_seconds and not Path(session.scratch, HOOKED).exists():
                return (
                    f"no Python of the command reported within {session.options.join_seconds:g} s (--join-seconds), so "
                    "it was stopped. If it starts one on another host, that needs PYTHONPATH and RLQUAL_SESSION passed "
                    "on; if it waits in a queue, run the check inside the allocation"
                )
            if reason := _given_up(session):  # a launcher may wait for the other ranks for good
                return reason
            time.sleep(POLL_SECONDS)
        return ""
    finally:
        progress.relay()


def _given_up(session: Session) -> str:
    final = Path(session.scratch, GAVE_UP)
    with suppress(OSError):
        if time.time() - final.stat().st_mtime > _LEAVING_SECONDS:
            return _why_ended(session, 1, []).reason
    return ""


def _marks(session: Session, log: IO[bytes]) -> object:
    """Output counts until training begins, as a download shows nothing else. Later it may be a mere heartbeat."""
    return stalls.written(session.folder()) or os.fstat(log.fileno()).st_size


def _runs_unhooked(process: subprocess.Popen[bytes]) -> bool:
    for child in _family(process):
        with suppress(psutil.Error):
            words, environment = child.cmdline(), child.environ()
            trains = words and is_python(words[0]) and environment and shims.__name__ not in " ".join(words)
            has_settled = time.time() - child.create_time() > 2
            if trains and has_settled and (ignoring_flag(words) or STARTUP not in environment.get("PYTHONPATH", "")):
                return True
    return False


def _start(session: Session) -> Start | None:
    with suppress(DamagedEvidence):
        return read_record(WorkerFolder.of(session.folder(), 0).record("start"), Start)
    return None


def _is_complete(session: Session) -> bool:
    def is_done(rank: int) -> bool:
        return WorkerFolder.of(session.folder(), rank).record("done").exists()

    start = _start(session) if is_done(0) else None
    return start is not None and all(map(is_done, range(start.world_size)))


def _how_far(session: Session) -> str:
    start = _start(session)
    if start is None:
        return "before any training was recorded"
    done = max(WorkerFolder.of(session.folder(), 0).indices("update"), default=start.state.updates)
    return f"after {done} of {start.declared.updates} updates"


def _why_ended(session: Session, status: int, lines: list[str]) -> Outcome:
    # The earliest of the last errors: one worker's crash brings down the others, and then their launcher.
    errors = sorted(Path(session.scratch).glob(ERRORS))
    errors = [error for error in errors if errors[-1].stat().st_mtime - error.stat().st_mtime < _AFTERMATH_SECONDS]
    if errors and (status or _start(session)):
        return read_record(errors[0], Outcome)
    if status:
        how = f"{describe_exit(status)} {_how_far(session)}" + (f": {lines[-1][:400]}" if lines else "")
    elif _start(session) is None:
        how = f"ended, and never trained under observation. {UNOBSERVED}"
    else:
        how = f"ended by itself {_how_far(session)}. If its job is that short, say so with --updates"
    return Outcome("broken", f"the script {how}")


def _family(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    try:
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)] if process.returncode is None else []
    except psutil.Error:
        return []


def _end_family(process: subprocess.Popen[bytes], session_file: str) -> None:
    """torchrun gives each worker a session of its own. One that outlives it is known by this phase's variable."""
    members = _family(process)
    for other in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if other.environ().get(SESSION_VARIABLE) == session_file:
                members.append(other)
    end_session(process.pid, members)
    process.wait()
