"""A time limit for code that runs on the main thread."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_TICK_SECONDS = 0.1
_PATIENCE_TICKS = 5

Result = TypeVar("Result")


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
