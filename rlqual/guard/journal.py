"""What a job touched, a line at a time, so that a process may be killed at any moment. It holds names, never values."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

Kind = Literal[
    "read",  # a file, with its stamp; without one, the user's code looked for it in vain
    "named",  # a file or folder that a command or setting names
    "model",  # a folder from which a library loaded a model or a tokenizer
    "listed",  # a folder
    "wrote",  # a file
    "output",  # a folder that the job writes into
    "variable",
    "module",  # top-level
    "path",  # an entry of sys.path
    "python",
    "script",
    "hub",  # a data file's hf:// address
    "unseen",  # words for something that cannot be pinned
]
Entries = dict[Kind, dict[str, str]]  # each name with its first stamp


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._noted: set[tuple[str, str]] = set()

    @classmethod
    def beside(cls, checkpoints: Path) -> "Journal":
        """An arm's. Like its checkpoints, it lies outside the receipt and where every node can write."""
        return cls(checkpoints.parent / ".touched" / checkpoints.name)

    def note(self, kind: Kind, name: str) -> None:
        if (kind, name) not in self._noted:
            self._noted.add((kind, name))
            line = json.dumps([kind, name, stamp(name) if kind in ("read", "named") else ""])
            with suppress(PermissionError):  # a reward's sandbox
                self.folder.mkdir(parents=True, exist_ok=True)
                # A file for each host, as appends over NFS are not atomic.
                with (self.folder / f"journal-{os.uname().nodename}").open("a", encoding="ascii") as file:
                    file.write(f"{line}\n")

    def entries(self) -> Iterator[tuple[Kind, str, str]]:
        for file in sorted(self.folder.glob("journal-*")):
            for line in file.read_text("ascii").splitlines():
                with suppress(ValueError):  # cut off by a full disk
                    kind, name, seen = json.loads(line)
                    yield kind, name, seen


def stamp(path: str) -> str:
    """Changes when the file is written. Empty if there is no file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"
