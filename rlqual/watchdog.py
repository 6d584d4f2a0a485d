"""Ends a process along with the one that it works for, even if that one is killed."""

import os
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.2


def on_death(pid: int, action: Callable[[], object]) -> threading.Thread:
    """Calls `action`, on the thread that this returns, once the process `pid` on this machine has ended."""
    is_parent = os.getppid() == pid

    def watch() -> None:
        # A parent's death shows at once. Any other process counts as alive until it is reaped.
        while os.getppid() == pid if is_parent else _exists(pid):
            time.sleep(_POLL_SECONDS)
        action()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)  # it is another user's
    return True
