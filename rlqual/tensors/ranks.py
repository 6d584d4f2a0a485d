"""What ranks tell each other: a few numbers, never a tensor."""

from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(range(rank_and_world_size()[1]) if group is None else dist.get_process_group_ranks(group))


def from_every_rank(value: Value) -> list[Value]:
    values = [value] * rank_and_world_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
