"""Finding a model, an optimizer and their tensors under wrappers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlqual.tensors.fsdp1 import Fsdp1Optimizer
from rlqual.tensors.shards import dtype_name
from rlqual.tensors.zero import ZeroOptimizer


def unwrap_model(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or _is_deepspeed(model):
            model = model.get_submodule("module")
        elif "_orig_mod" in model._modules:  # torch.compile
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _is_deepspeed(model: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)


def unwrap_optimizer(optimizer: Any) -> Any:
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def computing_dtype(module: nn.Module) -> str:
    """Of the forward pass that is under way."""
    weight: Any = next(module.parameters(), vars(module).get("weight"))  # FSDP 1 sets a plain view
    kind = weight.device.type
    return dtype_name(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype)


def stepped_tensors(weights: Mapping[str, Tensor], optimizer: Any) -> dict[str, tuple[Tensor, dict[str, Any]]]:
    """By the model's names: the tensor that the optimizer steps, and its parameter group."""
    if isinstance(optimizer, ZeroOptimizer | Fsdp1Optimizer):
        return optimizer.stepped()
    held = [(tensor, group) for group in optimizer.param_groups for tensor in group["params"]]
    by_identity = {id(tensor): (tensor, group) for tensor, group in held}
    own = {name: by_identity[id(weight)] for name, weight in weights.items() if id(weight) in by_identity}
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    masters = [(tensor.shape, tensor.dtype == torch.float32) for tensor, _ in held]
    if not own and masters == [(weight.shape, weight.dtype != torch.float32) for weight in trainable.values()]:
        return dict(zip(trainable, held, strict=True))  # float32 master copies, in the model's order
    return own
