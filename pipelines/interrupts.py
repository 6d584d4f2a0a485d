"""Turns the signals that ask a driver to stop into one KeyboardInterrupt, so that it can still sign."""

import signal
import threading
from typing import Any, Self

_NAMES = {signal.SIGINT: "Ctrl-C (SIGINT)", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}


class Interrupts:
    """The first signal raises, unless `hold` came first. Later ones are ignored: the clean-up is short."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._held = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _NAMES:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(self) -> None:
        self._held = True

    def _handle(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received = _NAMES[signal.Signals(number)]
            if not self._held:
                raise KeyboardInterrupt(self.received)
