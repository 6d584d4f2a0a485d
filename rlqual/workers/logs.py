"""What a phase leaves for people to read: its progress, and what its workers printed."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rlqual.redaction import redact
from rlqual.text import printable

PROGRESS = "progress.log"
OUTPUT = "workers.log"
_KEPT_BYTES = 64 * 1024  # of each worker's output


def note_progress(phase_folder: Path, text: str) -> None:
    """The file also carries progress to the driver, from any node."""
    with suppress(OSError), (phase_folder / PROGRESS).open("a", encoding="utf-8") as file:
        file.write(f"{printable(redact(text))}\n")


class ProgressReader:
    def __init__(self, phase_folder: Path, progress: Callable[[str], None]) -> None:
        self._path, self._progress = phase_folder / PROGRESS, progress
        self._offset = 0
        self.last = ""

    def relay(self) -> None:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                *lines, _unfinished = file.read().split(b"\n")
        except OSError:
            return
        for line in lines:
            self._offset += len(line) + 1
            self.last = line.decode(errors="replace")
            self._progress(self.last)


def keep_output(phase_folder: Path, raw_logs: Iterable[Path], detail: str = "") -> None:
    """Saves the end of each raw log, without secrets or terminal escapes. A full disk loses only this file."""
    sections = {}
    for path in raw_logs:
        with suppress(OSError), path.open("rb") as file:
            sections[path.stem] = tail(file, _KEPT_BYTES)
    sections["failure"] = detail
    text = "".join(f"== {name} ==\n{body.strip()}\n" for name, body in sections.items() if body.strip())
    if text:
        with suppress(OSError):
            (phase_folder / OUTPUT).write_text(printable(redact(text.replace("\r", "\n"))), encoding="utf-8")


def tail(file: IO[bytes], most_bytes: int) -> str:
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
    text = file.read().decode(errors="replace")
    return text.partition("\n")[2] if start else text  # a secret that is cut in two would not be recognised
