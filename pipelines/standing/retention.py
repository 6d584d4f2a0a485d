"""Deletes old checkpoints. A receipt signs them by digest only, so it stays valid."""

import shutil
from collections.abc import Collection
from pathlib import Path

from rlqual.evidence.layout import RunFolder
from rlqual.pipelines import driver_notes
from rlqual.pipelines.standing.ledger import origin_of


def prune_checkpoints(partition_folder: Path, keep: int, in_use: Collection[Path]) -> list[Path]:
    """Of all but the newest `keep` runs that Dagster made there, and those in use. Returns the runs that lost any."""
    runs = [RunFolder(path) for path in sorted(partition_folder.iterdir(), reverse=True) if not path.is_symlink()]
    pruned = []
    for folder in [run for run in runs if origin_of(run)][keep:]:
        if folder.path not in in_use and (checkpoints := _checkpoints(folder)):
            _marker(folder).parent.mkdir(exist_ok=True)
            _marker(folder).touch()
            for path in checkpoints:
                shutil.rmtree(path, ignore_errors=True)
            pruned.append(folder.path)
    return pruned


def was_pruned(folder: RunFolder) -> bool:
    return _marker(folder).exists()


def _checkpoints(folder: RunFolder) -> list[Path]:
    """The driver's notes lie among them, and stay. No link is followed."""
    root = driver_notes.home(folder).parent
    entries = root.iterdir() if root.is_dir() and not root.is_symlink() else ()
    return [path for path in entries if path != driver_notes.home(folder) and path.is_dir() and not path.is_symlink()]


def _marker(folder: RunFolder) -> Path:
    return driver_notes.home(folder) / "pruned"
