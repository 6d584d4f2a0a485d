"""A time limit for code that runs on the main thread."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_TICK_SECONDS = 0.1


class Overdue(BaseException):
    """Not an Exception, so that a reward's own `except Exception` lets it through."""


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raises Overdue inside the block once its time is up, and again for as long as the block ignores that.

    SIGALRM is left to math-verify. A thread wakes a block that waits; a CPU timer stops one that never lets go of
    the interpreter lock, as a runaway regular expression does.
    """
    if seconds is None:
        yield
        return
    end = time.monotonic() + seconds
    main = threading.get_ident()
    finished = threading.Event()
    armed, interrupted = True, False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if armed and time.monotonic() >= end:
            interrupted = True
            raise Overdue

    def wake() -> None:
        while not finished.wait(max(end - time.monotonic(), _TICK_SECONDS)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    waker = threading.Thread(target=wake, daemon=True)
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    waker.start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, max(seconds, _TICK_SECONDS), _TICK_SECONDS)
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        waker.join()
        # The default action ends the process, and a last tick may still be on its way.
        signal.signal(signal.SIGVTALRM, previous if callable(previous) else signal.SIG_IGN)
    if interrupted:
        raise Overdue
