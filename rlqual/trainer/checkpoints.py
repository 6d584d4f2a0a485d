"""All that a worker needs to go on: safetensors and JSON under a manifest. It appears whole or not at all."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlqual.errors import RlqualError
from rlqual.evidence import version_1
from rlqual.evidence.codec import from_json, to_json
from rlqual.files import sha256_file
from rlqual.tensors.shards import is_sharded
from rlqual.trainer.devices import global_random_state, set_global_random_state
from rlqual.trainer.policy import copy_weights, trainable
from rlqual.trainer.team import Team, load_shards, save_shards
from rlqual.trainer.worker import Worker

FORMAT = "rlqual.checkpoint"
VERSION = 2  # in version 1, the samples that wait for training are not flat
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Progress:
    """One worker's state, but for tensors."""

    updates: int
    cursor: int
    rates: list[float]
    scheduler: dict[str, Any]
    pending: dict[str, Any]  # rollouts that are drawn and not yet trained on in full
    sharded: list[str]  # the tensors that lie in the distributed checkpoint


def checkpoint_path(worker: Worker) -> Path:
    return worker.job.checkpoint_folder / f"update-{worker.arm.training.split_after}"


def save(worker: Worker, folder: Path) -> None:
    """Frozen tensors are left out: a resumed worker loads them from the model's folder."""
    rates = [group["lr"] for group in worker.optimizer.param_groups]
    tensors = {name: weight.detach() for name, weight in trainable(worker.model).items()} | _optimizer_tensors(worker)
    sharded = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
    progress = Progress(
        worker.updates_done, worker.data.cursor, rates, worker.scheduler.state_dict(), worker.pending(), list(sharded)
    )
    random_state = global_random_state(worker.device) | {"sampling": worker.generator.get_state()}
    with _writing(folder, worker.team) as partial:
        (partial / f"rank-{worker.team.rank}.json").write_text(json.dumps(to_json(progress)))
        save_file(random_state, partial / f"rank-{worker.team.rank}.safetensors")
        if worker.team.rank == 0:
            whole = {name: tensor.contiguous() for name, tensor in tensors.items() if name not in sharded}
            save_file(whole, partial / "tensors.safetensors")
        if sharded:
            save_shards(sharded, partial / "shards")


def restore(worker: Worker, folder: Path) -> None:
    version = check(folder, worker.team)
    try:
        progress = from_json(json.loads((folder / f"rank-{worker.team.rank}.json").read_bytes()), Progress)
        random_state = load_file(folder / f"rank-{worker.team.rank}.safetensors")
        _restore_tensors(worker, folder, progress.sharded)
        for group, rate in zip(worker.optimizer.param_groups, progress.rates, strict=True):
            group["lr"] = rate
        worker.scheduler.load_state_dict(progress.scheduler)
        worker.updates_done, worker.data.cursor = progress.updates, progress.cursor
        pending = progress.pending
        if version == 1:
            for holder in filter(None, [pending["batch"], *(order["reply"] for order in pending["orders"])]):
                holder["samples"] = list(map(version_1.trajectory, holder["samples"]))
        worker.set_pending(pending)
        worker.generator.set_state(random_state["sampling"].clone())
        set_global_random_state(random_state, worker.device)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise _damaged(folder, str(error)) from error


def _restore_tensors(worker: Worker, folder: Path, sharded: list[str]) -> None:
    """A weight is saved under its name, and its optimizer state under `name:slot`."""
    live = trainable(worker.model)
    tensors = {key: torch.empty_like(live[key.partition(":")[0]]) for key in sharded}
    if sharded:
        load_shards(tensors, folder / "shards")
    tensors |= load_file(folder / "tensors.safetensors")
    weights = {name: tensors.pop(name) for name in list(tensors) if ":" not in name}
    if weights.keys() != live.keys() or any(weight.shape != live[name].shape for name, weight in weights.items()):
        raise ValueError("its tensors are not this model's")
    copy_weights(worker.model, weights)
    _set_optimizer_tensors(worker, tensors)


def _optimizer_tensors(worker: Worker) -> dict[str, Tensor]:
    return {
        f"{name}:{slot}": value
        for name, weight in trainable(worker.model).items()
        for slot, value in worker.optimizer.state.get(weight, {}).items()
        if isinstance(value, Tensor)
    }


def _set_optimizer_tensors(worker: Worker, tensors: dict[str, Tensor]) -> None:
    optimizer, weights = worker.optimizer, trainable(worker.model)
    stepped = (weight for group in optimizer.param_groups for weight in group["params"])
    numbers = {weight: number for number, weight in enumerate(stepped)}
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        name, _, slot = key.rpartition(":")
        state[numbers[weights[name]]][slot] = value.clone()  # no longer a view of the file
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


@contextmanager
def _writing(folder: Path, team: Team) -> Iterator[Path]:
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


def check(folder: Path, team: Team) -> int:
    """Its version. Raises RlqualError unless the folder holds what was written. The workers share the hashing."""
    if not (folder / MANIFEST).is_file():
        raise RlqualError(
            f"{folder}: there is no checkpoint here. The split phase writes one, for all workers to read."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        name, version, workers, files = (manifest[key] for key in ("format", "version", "workers", "files"))
        listed = sorted(files.items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(folder / MANIFEST, "it is not a checkpoint's manifest") from error
    if name != FORMAT or version not in (1, VERSION):
        raise RlqualError(f"{folder}: the checkpoint is {name} {version}, and this release reads {FORMAT} {VERSION}.")
    if workers != team.size:
        raise RlqualError(f"{folder}: the checkpoint is of {workers} workers, and {team.size} are resuming it.")
    own = listed[team.rank :: team.size]
    changed = [file for file, digest in own if not (folder / file).is_file() or sha256_file(folder / file) != digest]
    if changed := team.gather(changed):
        raise _damaged(folder / changed[0], "it is missing, or has changed since it was written")
    return int(version)


def _damaged(path: Path, reason: str) -> RlqualError:
    return RlqualError(f"{path}: the checkpoint is damaged: {reason}. Check the disk, and run the recipe again.")
