"""FSDP2: weights, gradients and optimizer state divided among the workers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlqual.models.forward import damped_loop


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


def release(model: Any) -> None:
    """After a forward pass with no backward one, which leaves the root's weights gathered."""
    if hasattr(model, "reshard"):
        model.reshard()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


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
