"""Where the part of a tensor that this rank holds lies in the whole. No shard is ever gathered."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.errors import RecorderError
from rlqual.evidence.arrays import Integers
from rlqual.tensors.flat_parts import FlatPart, is_partitioned, zero_partition
from rlqual.tensors.fsdp1 import WRAPPED, members_of
from rlqual.tensors.ranks import Value, from_every_rank, rank_and_world_size

_WRAPPERS = re.compile(rf"(_checkpoint_wrapped_module|_orig_mod|{WRAPPED})(\.|$)")


@dataclass(frozen=True)
class Shard:
    """A box inside a tensor. That of a plain tensor is all of it."""

    local: Tensor
    shape: tuple[int, ...]  # of the whole
    offset: tuple[int, ...]
    holders: tuple[int, ...]  # the ranks whose shards make up one replica

    @classmethod
    def of(cls, tensor: Any) -> "Shard":
        shape = tuple(tensor.shape)
        if isinstance(tensor, FlatPart):
            return _FlatShard(tensor.read().detach(), shape, (tensor.start,), tensor.holders)
        if not is_sharded(tensor):
            local = tensor.to_dense() if tensor.is_sparse else tensor.detach()
            return cls(local, shape, (0,) * len(shape), rank_and_world_size()[:1])
        mesh, sizes, offset = tensor.device_mesh, list(shape), [0] * len(shape)
        replica: list[int | slice] = []
        for axis, (placement, place) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
            replica.append(place if placement.is_replicate() else slice(None))
            if placement.is_replicate():
                continue
            if type(placement).__name__ != "Shard":
                raise RecorderError(f"a tensor is placed as {placement!r}, and the check reads FSDP2's plain shards.")
            each = math.ceil(sizes[placement.dim] / mesh.size(axis))  # as torch.chunk cuts
            start = min(sizes[placement.dim], each * place)
            offset[placement.dim] += start
            sizes[placement.dim] = min(each, sizes[placement.dim] - start)
        holders = tuple(mesh.mesh[tuple(replica)].flatten().tolist())
        return cls(tensor.detach().to_local(), shape, tuple(offset), holders)

    def take(self, index: Integers) -> tuple[Integers, Tensor]:
        """Of these coordinates of the flattened whole: which lie here, and their values, on the shard's device."""
        if self.local.shape == self.shape:
            return np.arange(len(index)), self.local.take(torch.tensor(index, device=self.local.device))
        inside = np.array(np.unravel_index(index, self.shape)).T - self.offset  # [coordinate, axis]
        here = np.flatnonzero(((inside >= 0) & (inside < tuple(self.local.shape))).all(1))
        return here, self.local[tuple(torch.tensor(inside[here].T, device=self.local.device))]

    def slabs(self, elements: int) -> Iterator["Shard"]:
        """Views of about that size, cut along the leading axes."""
        axis = next((axis for axis, size in enumerate(self.local.shape) if size > 1), None)
        if axis is None or self.local.numel() <= elements:
            yield self
            return
        step = max(1, elements * self.local.shape[axis] // self.local.numel())
        for number, part in enumerate(self.local.split(step, axis)):
            offset = tuple(start + number * step * (own == axis) for own, start in enumerate(self.offset))
            yield from Shard(part, self.shape, offset, self.holders).slabs(elements)

    def boxes(self) -> Iterator["Shard"]:
        if self.local.numel():
            yield self

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.local.shape, strict=True))


class _FlatShard(Shard):
    """A run of the flattened tensor, which is a few boxes."""

    def take(self, index: Integers) -> tuple[Integers, Tensor]:
        inside = index - self.offset[0]
        here = np.flatnonzero((inside >= 0) & (inside < len(self.local)))
        return here, self.local[torch.tensor(inside[here], dtype=torch.long, device=self.local.device)]

    def slabs(self, elements: int) -> Iterator[Shard]:
        for box in self.boxes():
            yield from box.slabs(elements)

    def boxes(self) -> Iterator[Shard]:
        rest, start, shape = self.local, self.offset[0], self.shape or (1,)
        while len(rest):
            offset = tuple(map(int, np.unravel_index(start, shape)))
            # The outermost axis along which whole slices follow from here.
            axis = next(
                a for a in range(len(shape)) if not any(offset[a + 1 :]) and math.prod(shape[a + 1 :]) <= len(rest)
            )
            inner = shape[axis + 1 :]
            count = min(shape[axis] - offset[axis], len(rest) // math.prod(inner))
            size = count * math.prod(inner)
            local = rest[:size].view(*[1] * axis, count, *inner) if self.shape else rest[0]
            yield Shard(local, self.shape, offset[: len(self.shape)], self.holders)
            rest, start = rest[size:], start + size


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor") or isinstance(tensor, FlatPart)


def over_shards(shards: Mapping[str, Shard], parts: Mapping[str, Value]) -> dict[str, list[Value]]:
    """By tensor, the parts that its shards give. All ranks ask together, if any tensor is spread over them."""
    if all(len(shard.holders) == 1 for shard in shards.values()):
        return {name: [part] for name, part in parts.items()}
    by_rank = from_every_rank({name: part for name, part in parts.items() if len(shards[name].holders) > 1})
    by_rank[rank_and_world_size()[0]] = dict(parts)
    return {name: [by_rank[rank][name] for rank in shards[name].holders if name in by_rank[rank]] for name in parts}


class TensorSource:
    """A model's weights by name. FSDP and ZeRO 3 keep gathered copies at times, and this sees past them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        reshard(model)
        self._sharded = {name: weight for name, weight in model.named_parameters() if is_sharded(weight)}
        self._sharded |= {name: zero_partition(own) for name, own in model.named_parameters() if is_partitioned(own)}
        self.flattened = {member.name: member.part() for member in members_of(model)}

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded or self.flattened)

    def weights(self) -> dict[str, Any]:
        if self.flattened:
            return dict(self.flattened)
        named = self.model.named_parameters()
        return {name: weight if is_sharded(weight) else self._sharded.get(name, weight) for name, weight in named}


def stock_name(name: str) -> str:
    """Of a module or tensor, without the wrappers of activation checkpointing, torch.compile and FSDP 1."""
    return _WRAPPERS.sub("", name).rstrip(".")


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those in the state dict. The others are mostly caches, which a model rebuilds."""
    unsaved = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    }
    return {name: buffer for name, buffer in model.named_buffers() if name not in unsaved}


def fsdp_units(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(type(module), "reshard")}


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward one leaves weights gathered."""
    for unit in fsdp_units(model).values():
        unit.reshard()
    for handle in {member.handle for member in members_of(model)}:
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):  # it has run
            handle.reshard(True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
