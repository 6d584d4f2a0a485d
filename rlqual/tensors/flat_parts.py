"""A tensor of which each rank holds a run of the flattened values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlqual.tensors.ranks import rank_and_world_size, ranks_of


@dataclass(frozen=True, eq=False)
class FlatPart:
    """Stands for such a tensor, as ZeRO and FSDP 1 shard it."""

    read: Callable[[], Tensor]  # this rank's run, as it is now
    start: int
    shape: tuple[int, ...]
    holders: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    read_grad: Callable[[], "FlatPart | None"] = lambda: None

    @property
    def grad(self) -> "FlatPart | None":
        return self.read_grad()

    def numel(self) -> int:
        return math.prod(self.shape)


def zero_partition(weight: Any) -> Any:
    """Of a parameter under ZeRO 3, without the padding of the last rank's."""
    holders = ranks_of(weight.ds_process_group)
    start = holders.index(rank_and_world_size()[0]) * weight.ds_tensor.ds_numel
    count, place = max(0, weight.ds_numel - start), (start, tuple(weight.ds_shape), holders)
    return FlatPart(lambda: weight.ds_tensor[:count], *place, weight.dtype, weight.device, weight.requires_grad)


def is_partitioned(weight: Any) -> bool:
    return hasattr(weight, "ds_id")
