"""Scoring in a child process, for callers that are not on the main thread.

Only a main thread can be interrupted, and only there does math-verify work.
"""

import multiprocessing
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rlqual.errors import RlqualError
from rlqual.rewards.completion import Completion
from rlqual.watchdog import on_death

_START_SECONDS = 300
_SERVE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from rlqual.rewards import child, load_reward; child.serve(int(sys.argv[1]), load_reward)"
)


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
