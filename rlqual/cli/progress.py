"""Progress on standard error: one live line on a terminal, and plain lines anywhere else."""

import time
from contextlib import suppress
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from rlqual.capture import COST
from rlqual.evidence.records import Outcome
from rlqual.text import printable

_STYLES = {"finished": "green", "broken": "red", "skipped": "dim"}


class ProgressDisplay:
    """A terminal or pipe that has closed stops the display, not the run."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._started = time.monotonic()
        self._text = "starting"
        self._spinner = Spinner("dots")
        self._live = None
        if self._console.is_interactive:
            self._live = Live(console=self._console, get_renderable=self._line, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def update(self, text: str) -> None:
        if self._live and "\n" not in text and COST not in text:  # several lines, such as a script's error, stay too
            self._text = printable(text)
        else:
            self.say(text)

    def ended(self, arm: str, phase: str, outcome: Outcome) -> None:
        how = f" in {outcome.seconds:.1f} s" if outcome.status == "finished" else f": {outcome.reason}"
        self.say(f"{arm} {phase}: {outcome.status}{how}", _STYLES.get(outcome.status, ""))

    def say(self, text: str, style: str = "") -> None:
        with suppress(OSError, SystemExit):  # rich exits on a broken pipe
            self._console.print(self._stamped(printable(text), style))

    def _line(self) -> Spinner:
        self._spinner.update(text=self._stamped(self._text, ""))
        return self._spinner

    def _stamped(self, text: str, style: str) -> Text:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return Text.assemble((f"{minutes:2}:{seconds:02} ", "dim"), (text, style))
