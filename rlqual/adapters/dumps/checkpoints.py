"""Sums up a torch distributed checkpoint, piece by piece, in a form that does not depend on how it was sharded."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from rlqual.adapters.dumps import loading
from rlqual.adapters.dumps.checkpoint_index import Entry, read_index
from rlqual.adapters.dumps.loading import Unreadable
from rlqual.evidence.checkpoints import CheckpointSummary, TensorSummary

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
        value = loading.load(entry.pieces[0].read())
        if role == "step" and loading.is_number(value):
            checkpoint.steps[name] = loading.number(value, name)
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
        values, offsets = loading.load(stored), piece.offsets or (0,) * len(shape)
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
