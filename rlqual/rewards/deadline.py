"""A time limit for a reward: by signals on the main thread, and for any other thread by a child process.

Only a main thread can be interrupted, and only there does math-verify work.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any

from rlqual.errors import Result, RlqualError
from rlqual.rewards.styles import Completion
from rlqual.watchdog import on_death

_TICK_SECONDS = 0.1
_PATIENCE_TICKS = 5


_START_SECONDS = 300
_SERVE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from rlqual.rewards import deadline, load_reward; deadline.serve(int(sys.argv[1]), load_reward)"
)


class Overdue(BaseException):
    """Not an Exception, so that a reward's own `except Exception` lets it through."""


def call_within(seconds: float | None, work: Callable[[], Result]) -> Result:
    """Raises Overdue inside `work` once its time is up, and again for as long as it ignores that.

    SIGALRM is left to math-verify. A thread wakes work that waits; a CPU timer stops work that never lets go of
    the interpreter lock, as a runaway regular expression does.
    """
    if seconds is None:
        return work()
    seconds = min(seconds, 1e9)
    end = time.monotonic() + seconds
    main, here, tracer = threading.get_ident(), sys._getframe(), sys.gettrace()
    finished = threading.Event()
    armed, interruptions = True, 0

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal interruptions
        if armed and time.monotonic() >= end:
            interruptions += 1
            if interruptions > _PATIENCE_TICKS:
                _raise_from_next_line(frame, here)
            raise Overdue

    def wake() -> None:
        while not finished.wait(max(end - time.monotonic(), _TICK_SECONDS)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    waker = threading.Thread(target=wake, daemon=True)
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        waker.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, max(seconds, _TICK_SECONDS), _TICK_SECONDS)
        result = work()
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        waker.join()
        # The default action ends the process, and a last tick may still be on its way.
        signal.signal(signal.SIGVTALRM, previous if callable(previous) else signal.SIG_IGN)
        if interruptions:
            sys.settrace(tracer)
    if interruptions:
        raise Overdue
    return result


def _raise_from_next_line(frame: FrameType | None, outermost: FrameType) -> None:
    """Gets out of a retry loop with a bare `except:`, by raising again on the handler's own first line."""

    def watch(_: FrameType, event: str, __: object) -> Any:
        if event == "line":
            raise Overdue
        return watch

    while frame is not None and frame is not outermost:
        frame.f_trace = watch
        frame = frame.f_back
    sys.settrace(lambda *_: None)


class Child:
    """A process that has loaded one reward, and scores batch after batch."""

    def __init__(self, spec: str, sha256: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._connection)
        if self._ask(spec, _START_SECONDS) != sha256:
            self.stop()
            raise RlqualError(f"reward {spec}: its source changed after it was loaded. Run again.")

    def score(self, completions: Sequence[Completion], timeout: float | None) -> list[float | None]:
        """Raises TimeoutError or ChildProcessError, after which this child is gone."""
        scores = self._ask(list(completions), timeout)
        assert isinstance(scores, list)
        return scores

    def _ask(self, request: object, timeout: float | None) -> object:
        try:
            self._connection.send(request)
            answered = self._connection.poll(timeout)
            reply = self._connection.recv() if answered else None
        except (EOFError, OSError):
            self.stop()
            raise ChildProcessError(f"its process ended with status {self._process.returncode}") from None
        except BaseException:  # Ctrl-C: a late reply must not pass for the next batch's
            self.stop()
            raise
        if not answered:
            self.stop()
            raise TimeoutError
        if isinstance(reply, RlqualError):
            raise reply
        return reply


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


def serve(descriptor: int, load_reward: Callable[[str, Path], Any]) -> None:
    on_death(os.getppid(), lambda: os._exit(1))
    connection = Connection(descriptor)
    reward = None
    try:
        while True:
            request = connection.recv()
            try:
                if reward is None:
                    reward = load_reward(request, Path.cwd())
                    connection.send(reward.sha256)
                else:
                    connection.send(reward.score(request))
            except RlqualError as error:
                connection.send(error)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return
