"""The workers of a phase, joined by torch.distributed. A team of one needs no process group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Item = TypeVar("Item")

_BUCKET = 2**22  # elements; smaller gradients travel together


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def gather(self, items: list[Item]) -> list[Item]:
        """Every worker's items, in rank order, for every worker."""
        if self.size == 1:
            return items
        shares: list[Any] = [None] * self.size
        dist.all_gather_object(shares, items)
        return [item for share in shares for item in share]

    def wait(self) -> None:
        self.gather([])

    def sum_gradients(self, weights: list[nn.Parameter]) -> None:
        """A tensor that has a gradient on no worker keeps none, as it would with one worker."""
        if self.size == 1:
            return
        gradients = []
        for index in sorted(set(self.gather([index for index, w in enumerate(weights) if w.grad is not None]))):
            weight = weights[index]
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        for bucket in _buckets(gradients):
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            dist.all_reduce(flat)
            for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))


def share(count: int, team: Team) -> range:
    """This worker's part of `count` items: a run of neighbours, so that a group's prompt is seldom computed twice."""
    size, extra = divmod(count, team.size)
    start = team.rank * size + min(team.rank, extra)
    return range(start, start + size + (team.rank < extra))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.numel()
        if size >= _BUCKET:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
