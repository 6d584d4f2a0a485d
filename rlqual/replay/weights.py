"""Brings a model to the weights that the trainer had, version by version."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from rlqual.errors import RlqualError
from rlqual.evidence.codec import read_record
from rlqual.evidence.snapshots import ModelRecord, Piece, SnapshotFolder
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.shards import saved_buffers, stock_name

_OWN_MODEL = "Check with --own-model to replay on the script's own model."
_HEADROOM = 1.5  # times the float32 weights, for activations


def stock_model(record: ModelRecord, folder: Path | None, device: str | None) -> nn.Module:
    from rlqual.models.stock import build

    assert record.architecture is not None
    if record.unwritten and not (folder and folder.is_dir()):
        raise RlqualError(f"the model's folder {folder} is not here. Name a copy of it with `rlqual replay --model`.")
    model: nn.Module = build(record.architecture, folder if record.unwritten else None)
    held, wanted = tensors_of(model).keys(), set(map(stock_name, record.held_as))
    if odd := sorted(held ^ wanted):
        raise RlqualError(f"the stock model differs from the trainer's in its tensors, such as {odd[0]}. {_OWN_MODEL}")
    device = device or (record.device if torch.cuda.is_available() else "cpu")
    return model.to(device) if device != "cuda" else _on_gpus(model)


def _on_gpus(model: Any) -> Any:
    """Over as many as it needs."""
    needed = _HEADROOM * 4 * sum(weight.numel() for weight in model.parameters())
    free = [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    if needed <= free[0]:
        return model.to("cuda:0")
    if needed > sum(free):
        raise RlqualError(f"it needs {needed / 1e9:.0f} GB on the GPUs, and {sum(free) / 1e9:.0f} GB are free.")
    from accelerate import dispatch_model, infer_auto_device_map

    room: Any = {index: int(size / _HEADROOM) for index, size in enumerate(free)}
    layers = list(getattr(model, "_no_split_modules", None) or [])
    return dispatch_model(model, infer_auto_device_map(model, room, no_split_module_classes=layers))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        stock_name(name): tensor for name, tensor in (dict(model.named_parameters()) | saved_buffers(model)).items()
    }


@torch.no_grad()
def prepare(model: nn.Module, record: ModelRecord) -> None:
    """Holds the tensors that no snapshot has to their fingerprints, and takes over the trainer's dropout."""
    tensors = tensors_of(model)
    held_as = {name: getattr(torch, record.held_as[name]) for name in record.unwritten}
    found = fingerprints({name: tensors[stock_name(name)] for name in record.unwritten}, held_as)
    if odd := [name for name, mark in record.unwritten.items() if found[name] != mark]:
        where = f"in {record.folder} are not those that the trainer held. {_OWN_MODEL}"
        raise RlqualError(
            f"{len(odd)} tensors ({odd[0]}) {where if record.architecture else 'changed, though frozen.'}"
        )
    for name in record.unwritten:
        _round(tensors[stock_name(name)], record, name)
    for name, module in model.named_modules():
        settings = record.module_settings.get(stock_name(name), {})
        vars(module).update({key: value for key, value in settings.items() if key in vars(module)})


@torch.no_grad()
def advance(model: nn.Module, record: ModelRecord, snapshots: SnapshotFolder, version: int, ranks: int) -> None:
    """A snapshot holds what changed since the one before, so they are loaded in their order."""
    tensors, filled = tensors_of(model), defaultdict[str, int](int)
    for rank in range(ranks):
        listing = snapshots.pieces(rank, version)
        for piece in read_record(listing, list[Piece]):
            with safe_open(listing.with_name(piece.file), framework="pt") as file:
                values = file.get_tensor(piece.key)
            box = tuple(slice(start, start + size) for start, size in zip(piece.offset, values.shape, strict=True))
            tensors[stock_name(piece.name)][box] = values.to(tensors[stock_name(piece.name)].device)
            filled[piece.name] += values.numel()
    for name, count in filled.items():
        if count != math.prod(tensors[stock_name(name)].shape):
            raise RlqualError(f"the snapshots hold only a part of {name}.")
        _round(tensors[stock_name(name)], record, name)


def _round(tensor: Tensor, record: ModelRecord, name: str) -> None:
    for dtype in {record.held_as[name], record.used_as[name]} - {"float32"}:
        tensor.copy_(tensor.to(getattr(torch, dtype)))
