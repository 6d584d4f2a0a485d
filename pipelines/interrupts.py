"""Turns the signals that ask a driver to stop into a KeyboardInterrupt, so that it can still sign."""

import math
import signal
import threading
import time
from typing import Any, Self

_QUIET_SECONDS = 5.0


class Interrupts:
    """A signal raises until `hold` is called. An impatient repeat does not, as it would break into the clean-up."""

    def __init__(self, sigint: str = "Ctrl-C (SIGINT)") -> None:
        self._names = {signal.SIGINT: sigint, signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}
        self.received: str | None = None
        self._quiet_until = -math.inf
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._names:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(self) -> None:
        self._quiet_until = math.inf

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or self._names[signal.Signals(number)]
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            raise KeyboardInterrupt(self.received)
