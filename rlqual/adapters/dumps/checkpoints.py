"""A torch distributed checkpoint, summed up piece by piece in a form that does not depend on how it was sharded."""

import hashlib
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rlqual.adapters.dumps import archive
from rlqual.adapters.dumps.archive import Unreadable
from rlqual.evidence.checkpoints import CheckpointSummary, TensorSummary

_PACKAGE = "torch.distributed.checkpoint"
_ALLOWED = {
    f"{_PACKAGE}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
    f"{_PACKAGE}.filesystem": {"_StorageInfo"},
    f"{_PACKAGE}.planner": {"SavePlan", "WriteItem", "WriteItemType", "TensorWriteData"},  # Megatron keeps its plans
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
_AGAIN = "If the trainer is still saving, wait; else copy the checkpoint again"
PROBES = 1024  # a tensor
PARTS = ("model", "optimizer", "optim", "lr_scheduler")  # a checkpoint may keep each in a folder of its own
_BLOCK = 2**22  # values
_NUMBERED = re.compile(r"(?i)(?:.*(?:iter|step|checkpoint|ckpt|update)[-_]?)?(\d{1,12})")
_ROLES = {
    "second": r"exp_avg_sq",
    "first": r"exp_avg",
    "momentum": r"momentum_buffer",
    "step": r"optim.*[./]step$|^state\..*\.step$",
    "schedule": r"scheduler.*[./](last_epoch|_last_lr|num_steps)\b|param_groups.*[./]lr$",
    "master": r"optim.*[./](fp32_param|param)([./]|$)",
    "other": r"optim|scheduler|rng|_extra_state|rerun_state",
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Piece:
    file: Path
    start: int
    length: int
    offsets: tuple[int, ...]  # in the whole tensor

    def read(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...] | None  # None: it is no tensor
    pieces: list[Piece]


class _Unpickler(pickle.Unpickler):
    """`.metadata` is a plain pickle, so every name in it becomes an inert stand-in."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()) and module.partition(".")[0] != "megatron":
            raise Unreadable(f"its .metadata holds a refused type ({module}.{name}), which is never loaded")

        class StandIn:
            def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
                self = super().__new__(cls)
                vars(self).update(arguments=arguments, state=None)
                return self

            def __setstate__(self, state: Any) -> None:
                vars(self)["state"] = state

        return StandIn


def read_index(folder: Path) -> dict[str, Entry]:
    if not (folder / ".metadata").is_file():
        raise Unreadable(f"it has no .metadata, which is written last. {_AGAIN}")
    with (folder / ".metadata").open("rb") as file:
        try:
            metadata = _Unpickler(file).load().state
            entries = {
                str(key): Entry(_size(value.state["size"]) if value.state else None, [])
                for key, value in metadata["state_dict_metadata"].items()
            }
            for index, stored in metadata["storage_data"].items():
                offsets = _size(index.state["offset"]) if index.state.get("offset") else ()
                entries[index.state["fqn"]].pieces.append(_piece(folder, stored.state, offsets))
        except Unreadable:
            raise
        except Exception as error:  # a damaged pickle can fail in any way
            raise Unreadable(f"its .metadata is empty, truncated or not a checkpoint's. {_AGAIN}") from error
    if not entries:
        raise Unreadable("it is empty: its .metadata lists nothing. Check what was saved")
    return entries


def _size(stand_in: Any) -> tuple[int, ...]:
    sizes = stand_in if isinstance(stand_in, tuple | list) else stand_in.arguments[0]
    if not all(type(size) is int and 0 <= size < 2**48 for size in sizes):
        raise ValueError("not a size")
    return tuple(sizes)


def _piece(folder: Path, stored: dict[str, Any], offsets: tuple[int, ...]) -> Piece:
    name, (start, length) = Path(stored["relative_path"]), _size((stored["offset"], stored["length"]))
    if name.is_absolute() or ".." in name.parts:
        raise Unreadable(f"its .metadata points outside the checkpoint ({name}), which is never followed")
    if stored.get("transform_descriptors"):
        raise Unreadable("its pieces are compressed or otherwise transformed. Save it without stream extensions")
    if not (folder / name).is_file():
        raise Unreadable(f"{name} is missing. {_AGAIN}")
    if (folder / name).stat().st_size < start + length:
        raise Unreadable(f"{name} is truncated. {_AGAIN}")
    return Piece(folder / name, start, length, offsets)


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path
    parts: list[Path]

    @property
    def after_update(self) -> int | None:
        found = _NUMBERED.fullmatch(self.path.resolve().name)
        if not found:
            return None
        # Megatron names it by the rollout just trained on; Miles's FSDP backend, which keeps parts, by the next one.
        return int(found[1]) - (found[0].startswith("iter_") and self.parts != [self.path])


def read_checkpoint(folder: CheckpointFolder) -> CheckpointSummary:
    checkpoint = CheckpointSummary(folder.path.resolve().name, folder.after_update, {}, {}, {})
    for part in folder.parts:
        for key, entry in read_index(part).items():
            name = key if part == folder.path else f"{part.name}/{key}"
            role = next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "weight")
            try:
                _read_entry(checkpoint, name, role, entry)
            except Unreadable as problem:
                raise Unreadable(f"in `{key}`, {problem}") from problem
    return checkpoint


def _read_entry(checkpoint: CheckpointSummary, name: str, role: str, entry: Entry) -> None:
    if role == "other" or (entry.shape is not None and not math.prod(entry.shape)):
        return
    if not entry.pieces:
        raise Unreadable("the values are missing. Copy the checkpoint again")
    if role in ("step", "schedule"):
        value = archive.load(entry.pieces[0].read())
        if role == "step" and archive.is_number(value):
            checkpoint.steps[name] = archive.number(value, name)
        elif role == "schedule":
            checkpoint.schedule[name] = repr(value)[:200]
    elif entry.shape is not None:
        checkpoint.tensors[name] = _summarise(name, role, entry, entry.shape or (1,))


def _summarise(name: str, role: str, entry: Entry, shape: tuple[int, ...]) -> TensorSummary:
    size = math.prod(shape)
    if size >= 2**62:
        raise Unreadable("the size is impossible. Copy the checkpoint again")
    random = np.random.default_rng(int.from_bytes(hashlib.sha256(ascii(name).encode()).digest()[:8]))
    places = np.array(np.unravel_index(random.choice(size, min(size, PROBES), replace=False), shape)).T
    probes, checksum, nonzero, finite, dtype = np.zeros(len(places)), 0, False, True, ""
    for piece in entry.pieces:
        stored = piece.read()
        values, offsets = archive.load(stored), piece.offsets or (0,) * len(shape)
        if not isinstance(values, torch.Tensor) or values.is_sparse or values.is_meta or values.numel() > len(stored):
            raise Unreadable("a piece is no plain tensor. Copy the checkpoint again")
        values = values.detach()[(None,) * (len(shape) - values.dim())]  # one layer of a stack has no axis for it
        ends = [at + length for at, length in zip(offsets, values.shape, strict=False)]
        if len(offsets) != len(shape) or values.dim() != len(shape) or np.greater(ends, shape).any():
            raise Unreadable("a piece does not fit its tensor. Copy the checkpoint again")
        if values.is_complex() or not values.numel():
            continue
        dtype = str(values.dtype).removeprefix("torch.")
        inside = ((places >= offsets) & (places < ends)).all(axis=1)
        probes[inside] = values[tuple(torch.from_numpy(places[inside] - offsets).T)].double().numpy()
        axis = int(np.argmax(values.shape))
        rows = max(1, _BLOCK * values.shape[axis] // values.numel())
        for number, block in enumerate(values.split(rows, dim=axis)):
            checksum += _checksum(block, [at + number * rows * (a == axis) for a, at in enumerate(offsets)])
            largest = float(block.to(torch.float64 if block.itemsize == 8 else torch.float32).abs().max())
            nonzero, finite = nonzero or largest != 0, finite and math.isfinite(largest)
    return TensorSummary(role, dtype, checksum % 2**64, nonzero, finite, probes)


def _checksum(block: torch.Tensor, offsets: list[int]) -> int:
    """The values' bits, each weighted by its place in the whole tensor, so that pieces add up in any order."""
    total = block.contiguous().view(_BITS[block.itemsize]).numpy().astype(np.int64).view(np.uint64)
    total ^= total >> np.uint64(32)  # else two changes in a top bit would cancel
    for axis in reversed(range(block.dim())):
        total = total @ _weights(offsets[axis], block.shape[axis], axis)
    return int(total)


def _weights(start: int, count: int, axis: int) -> NDArray[np.uint64]:
    mixed = np.arange(start, start + count, dtype=np.uint64) + np.uint64((axis + 1) << 48)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(29)
    return mixed | np.uint64(1)
