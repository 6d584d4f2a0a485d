"""The files that a receipt covers."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from rlqual.receipts.statement import RECEIPT, SUMS

_CHECKPOINTS = "checkpoints"


@dataclass
class Listing:
    files: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    """Entries that cannot be evidence, each with the reason."""


def list_evidence(folder: Path) -> Listing:
    """Everything in the folder but the receipt, its sums and the checkpoints. No link is followed."""
    listing = Listing()
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(folder / prefix) as entries:
                for entry in entries:
                    name = prefix + entry.name
                    if entry.is_symlink():
                        listing.refused[name] = "is a link, and links are not followed"
                    elif entry.is_dir():
                        pending += [] if name == _CHECKPOINTS else [f"{name}/"]
                    elif not entry.is_file():
                        listing.refused[name] = "is not a regular file"
                    elif name not in (RECEIPT, SUMS):
                        listing.files.add(name)
        except OSError as error:
            listing.refused[prefix or "."] = f"cannot be listed: {error.strerror}"
    return listing
