"""Takes rlqual's source and users' rewards to the nodes of a cluster, where the workers hash what arrived."""

import hashlib
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import rlqual
from rlqual.errors import RlqualError
from rlqual.trainer.job import Job

_LEFT_BEHIND = shutil.ignore_patterns("__pycache__", ".*")


def pack(folder: Path, rewards: Iterable[str]) -> Path:
    """A reward travels with the Python files beside it."""
    shutil.copytree(Path(rlqual.__file__).parent, folder / "rlqual", ignore=_LEFT_BEHIND)
    for file in filter(None, map(reward_file, rewards)):
        destination = folder / _shipped_name(file)
        destination.mkdir(exist_ok=True)
        for neighbour in filter(Path.is_file, file.parent.glob("*.py")):
            shutil.copyfile(neighbour, destination / neighbour.name)
    return folder


def arrive(job: Job, node: str) -> Job:
    """The job, with the paths that hold on this node."""
    if not job.packet_folder.is_dir():
        raise RlqualError(
            f"node {node} cannot see {job.packet_folder}. "
            "On a cluster, `--out` must lie on a file system that every node mounts at the same path."
        )
    if file := reward_file(job.arm.reward):
        shipped = Path.cwd() / _shipped_name(file) / file.name
        # The same file on a shared path is preferred, as it may read data beside it.
        if shipped.is_file() and not (file.is_file() and file.read_bytes() == shipped.read_bytes()):
            job = replace(job, arm=replace(job.arm, reward=f"{shipped}:{job.arm.reward.rpartition(':')[2]}"))
    return job


def reward_file(spec: str) -> Path | None:
    """None for a built-in reward."""
    file = spec.rpartition(":")[0]
    return Path(file) if file else None


def _shipped_name(file: Path) -> str:
    return f"reward-{hashlib.sha256(bytes(file.parent)).hexdigest()[:12]}"
