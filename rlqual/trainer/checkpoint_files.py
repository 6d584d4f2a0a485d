"""A checkpoint's folder: safetensors and JSON under a manifest of their digests. It appears whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rlqual.errors import RlqualError
from rlqual.files import sha256_file
from rlqual.trainer.team import Team

FORMAT = "rlqual.checkpoint"
VERSION = 1
MANIFEST = "manifest.json"


@contextmanager
def writing(folder: Path, team: Team) -> Iterator[Path]:
    """Gives every worker the same folder to write into, which then becomes `folder`."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        if team.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        team.wait()
        yield partial
        team.wait()
        if team.rank == 0:
            names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
            files = {name: sha256_file(partial / name) for name in names}
            manifest = {"format": FORMAT, "version": VERSION, "workers": team.size, "files": files}
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=2))
            partial.replace(folder)
        team.wait()
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RlqualError(
            f"{folder}: cannot write the checkpoint ({error}). It needs free space, on a path that all workers share."
        ) from error


def check(folder: Path, team: Team) -> None:
    """Raises RlqualError unless the folder holds what was written. The workers share the hashing."""
    if not (folder / MANIFEST).is_file():
        raise RlqualError(
            f"{folder}: there is no checkpoint here. The split phase writes one, for all workers to read."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        name, version, workers, files = (manifest[key] for key in ("format", "version", "workers", "files"))
        listed = sorted(files.items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder / MANIFEST, "it is not a checkpoint's manifest") from error
    if (name, version) != (FORMAT, VERSION):
        raise RlqualError(f"{folder}: the checkpoint is {name} {version}, and this release reads {FORMAT} {VERSION}.")
    if workers != team.size:
        raise RlqualError(f"{folder}: the checkpoint is of {workers} workers, and {team.size} are resuming it.")
    own = listed[team.rank :: team.size]
    changed = [file for file, digest in own if not (folder / file).is_file() or sha256_file(folder / file) != digest]
    if changed := team.gather(changed):
        raise damaged(folder / changed[0], "it is missing, or has changed since it was written")


def damaged(path: Path, reason: str) -> RlqualError:
    return RlqualError(f"{path}: the checkpoint is damaged: {reason}. Check the disk, and run the recipe again.")
