"""A checksum of every element, taken on the tensor's own device. It tells accidents apart, no more.

It is the sum, modulo 2^64, of each element's bits times an odd hash of its place, so the sums of shards add up.
"""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rlqual.evidence.records import ADDITIVE
from rlqual.tensors.shards import Shard, dtype_name, over_shards

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU_SLAB, _GPU_SLAB = 2**18, 2**23  # elements at a time: within the cache, and few enough launches


def fingerprints(tensors: Mapping[str, Tensor], cast: Mapping[str, torch.dtype] | None = None) -> dict[str, str]:
    """Of the tensors as they are, or as they would be in the dtypes of `cast`."""
    shards = {name: Shard.of(tensor) for name, tensor in tensors.items()}
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()} | dict(cast or {})
    sums = over_shards(shards, {name: partial_sum(shard, dtypes[name]) for name, shard in shards.items()})
    return {name: f"{dtype_name(dtypes[name])}{ADDITIVE}{sum(parts) % 2**64:016x}" for name, parts in sums.items()}


def partial_sum(shard: Shard, dtype: torch.dtype) -> int:
    device = shard.local.device
    total = torch.zeros((), dtype=torch.int64, device=device)
    for slab in shard.slabs(_CPU_SLAB if device.type == "cpu" else _GPU_SLAB):
        values = slab.local.to(dtype)
        values = torch.view_as_real(values).sum(-1) if values.is_complex() else values
        sums = values.view(_BITS[values.element_size()]).to(torch.int64, copy=True)
        for axis, own in reversed(list(enumerate(slab.box))):
            sums = sums.mul_(_multipliers(axis, own.start, own.stop, device)).sum(-1)
        total += sums
    return int(total)


@functools.lru_cache(maxsize=1024)
def _multipliers(axis: int, start: int, stop: int, device: torch.device) -> Tensor:
    """SplitMix64 of each place along an axis. A place's own hash is their product."""
    mixed = (np.arange(start, stop, dtype=np.uint64) + np.uint64((axis + 1) << 48)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    with torch.inference_mode(False):
        return torch.tensor(((mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)).view(np.int64), device=device)
