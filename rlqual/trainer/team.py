"""The workers of a phase, joined by torch.distributed, and FSDP2 among them. A team of one needs no process group."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlqual.models.forward import damped_loop
from rlqual.tensors.shards import is_sharded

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


def shard(model: nn.Module, workers: int, device: torch.device) -> nn.Module:
    """Moves each layer's shard to the device in turn. Gradients are summed, as the token weights span all workers."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (workers,))
    loop = damped_loop(model)
    # The damped loop runs these again from inside their own forward call, so they are gathered with the root.
    repeated = [*loop.block, *loop.tail] if loop else []
    for unit in [*(layer for layer in _layers(model) if layer not in repeated), model]:
        sharded: Any = fully_shard(unit, mesh=mesh)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    return model


def whole(tensor: Any) -> Tensor:
    """All of a tensor. For a sharded one, every rank must ask at the same time."""
    gathered: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return gathered


def own_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def save_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """A torch distributed checkpoint, as safetensors: its default format keeps a pickle."""
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    save(tensors, storage_writer=HuggingFaceStorageWriter(str(folder), save_distributed=True))


def load_shards(into: dict[str, Tensor], folder: Path) -> None:
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
    from torch.distributed.checkpoint.state_dict_loader import load

    load(into, storage_reader=HuggingFaceStorageReader(str(folder)))


def _layers(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _layers(child)]
