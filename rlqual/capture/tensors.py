"""Finding a model's tensors under wrappers and shards."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")


def unwrap_model(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:  # torch.compile
            model = model.get_submodule("_orig_mod")
        else:
            return model


def unwrap_optimizer(optimizer: Any) -> Any:
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one, every rank must ask at the same time."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def computing_dtype(module: nn.Module) -> str:
    """Of the forward pass that is under way."""
    weight = next(module.parameters())
    kind = weight.device.type
    return dtype_name(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype)


def stepped_tensors(model: nn.Module, optimizer: Any) -> dict[str, tuple[Tensor, dict[str, Any]]]:
    """By the model's names: the tensor that the optimizer steps, and its parameter group."""
    held = [(tensor, group) for group in optimizer.param_groups for tensor in group["params"]]
    by_identity = {id(tensor): (tensor, group) for tensor, group in held}
    own = {name: by_identity[id(weight)] for name, weight in model.named_parameters() if id(weight) in by_identity}
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    masters = [(tensor.shape, tensor.dtype == torch.float32) for tensor, _ in held]
    if not own and masters == [(weight.shape, weight.dtype != torch.float32) for weight in trainable.values()]:
        return dict(zip(trainable, held, strict=True))  # float32 master copies, in the model's order
    return own


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def from_every_rank(value: Value) -> list[Value]:
    values = [value] * rank_and_world_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
