"""The process that stands between a driver and its workers, and what it and the driver say to each other.

It leads a session of its own. So Ctrl-C reaches the driver alone, whatever the workers start can be found and ended,
and when either the driver or the supervisor is killed, the other cleans up.
"""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from rlqual.evidence.records import BreakKind
from rlqual.recipe.schema import Arm
from rlqual.trainer.job import Job

PEER_GRACE_SECONDS = 5.0  # how long a secondary failure waits for the one that caused it
POLL_SECONDS = 0.05
WAIT_SECONDS = 0.25  # between looks at other things, where the answer ends the wait at once
_LONGEST_SCRATCH = 39  # bytes; Ray's socket paths must fit in 107


@dataclass(frozen=True)
class RaySettings:
    address: str | None
    wait_seconds: float
    expected: list[int]  # how many processes each coming phase needs
    rewards: list[str]  # to ship to a cluster


@dataclass(frozen=True)
class Assignment:
    """Run this phase. The answer is a Failure, or None."""

    job: Job
    device: str  # cpu or cuda; on a cluster also auto
    threads: int  # of each worker
    scratch: Path  # private, on the driver's machine: raw logs and the rendezvous file
    environment: dict[str, str]
    working_folder: str
    import_path: list[str]


@dataclass(frozen=True)
class Reservation:
    """See whether the cluster can hold this arm. The answer is a Failure, or None."""

    arm: Arm


@dataclass(frozen=True)
class Failure:
    reason: str
    detail: str = ""  # a traceback, for the log
    secondary: bool = False  # what a worker sees when another one has gone
    fatal: bool = False  # the supervisor can run no more phases
    kind: BreakKind = "error"


def root_cause(failures: list[Failure]) -> Failure | None:
    return min(failures, key=lambda failure: failure.secondary, default=None)


class Supervisor:
    """The driver's end."""

    def __init__(self, module: str, settings: object, environment: dict[str, str], grace_seconds: float = 0) -> None:
        fits = len(os.fsencode(tempfile.gettempdir())) + len("/rlqual-12345678") <= _LONGEST_SCRATCH
        self.scratch = Path(tempfile.mkdtemp(prefix="rlqual-", dir=None if fits else "/tmp"))
        self._grace_seconds = grace_seconds
        self._connection, theirs = multiprocessing.Pipe()
        import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with theirs, (self.scratch / "supervisor.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(self.scratch)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.scratch,
                env={**environment, "PYTHONPATH": import_path},
                start_new_session=True,
            )
        self._connection.send(settings)

    def ask(self, request: object, while_waiting: Callable[[], None]) -> Failure | None:
        """Raises ChildProcessError if the supervisor has gone."""
        with self._or_gone():
            self._connection.send(request)
        while not self._connection.poll(WAIT_SECONDS):
            while_waiting()
        with self._or_gone():
            answer: Failure | None = self._connection.recv()
        return answer

    def stop(self) -> None:
        """Returns when no process of the session is left. Its scratch folder stays until `remove`."""
        self._connection.close()
        if self._grace_seconds:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._grace_seconds)
        end_session(self._process.pid)
        self._process.wait()

    def remove(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    @contextmanager
    def _or_gone(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            self.stop()
            raise ChildProcessError(describe_exit(self._process.returncode)) from None


@contextmanager
def supervising() -> Iterator[tuple[Connection, Path]]:
    """The supervisor's end. The block ends when the driver hangs up, which its death does too."""
    connection, scratch = Connection(int(sys.argv[1])), Path(sys.argv[2])
    os.set_inheritable(connection.fileno(), False)
    try:
        with suppress(EOFError, BrokenPipeError, ConnectionResetError):
            yield connection, scratch
    except BaseException:
        traceback.print_exc()
        abandon(None, status=1)
    abandon(scratch)


def abandon(scratch: Path | None, status: int = 0) -> None:
    """Ends this supervisor and everything that it started."""
    end_session(os.getpid())
    if scratch is not None:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)


def end_session(leader: int, strays: Collection[psutil.Process] = ()) -> None:
    """Kills `strays` and every process, but for this one, in the session that `leader` began.

    It waits for their end, as the next phase needs their ports and GPU memory.
    """

    def lives_on(pid: int) -> bool:
        try:
            is_ours = os.getsid(pid) == leader or any(stray.pid == pid and stray.is_running() for stray in strays)
            return is_ours and pid != os.getpid() and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False

    deadline = time.monotonic() + 30
    while (members := list(filter(lives_on, psutil.pids()))) and time.monotonic() < deadline:
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
