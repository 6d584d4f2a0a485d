"""What a worker reads back about itself, its model and its optimizer."""

import os
import resource
import socket
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlqual.capture.wrappers import stepped_tensors
from rlqual.evidence.records import Process
from rlqual.models.forward import is_transformers, loop_count
from rlqual.tensors.fsdp1 import Fsdp1Optimizer
from rlqual.tensors.shards import TensorSource, dtype_name
from rlqual.tensors.zero import ZeroOptimizer

_IMPORTED = {os.getpid(): time.time_ns()}


def this_process() -> Process:
    try:
        started = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]  # clock ticks since boot
    except OSError:
        started = str(_IMPORTED.setdefault(os.getpid(), time.time_ns()))
    return Process(socket.gethostname(), os.getpid(), started)


def device_name(model: nn.Module) -> str:
    device = next(model.parameters()).device
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def peak_memory(device: torch.device) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"peak_memory_bytes": float(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)}
    if device.type == "cuda":
        peaks["peak_gpu_memory_bytes"] = float(torch.cuda.max_memory_allocated(device))
    return peaks


def optimizer_name(optimizer: Any) -> str:
    """`adamw` or `adam` by what the known classes will do; any other optimizer by its class."""
    optimizer = optimizer.inner if isinstance(optimizer, ZeroOptimizer | Fsdp1Optimizer) else optimizer
    library = type(optimizer).__module__.partition(".")[0]
    if library == "bitsandbytes" and getattr(optimizer, "optimizer_name", "") == "adam":
        return "adamw"  # its Adam decays so too
    if library == "deepspeed" and type(optimizer).__name__ in ("FusedAdam", "DeepSpeedCPUAdam"):
        return "adamw" if optimizer.adam_w_mode else "adam"
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        groups = optimizer.param_groups
        if any(group.get("amsgrad") for group in groups):
            return "adam with amsgrad"
        by_class = isinstance(optimizer, torch.optim.AdamW)  # an older torch has no such setting
        coupled = any(group["weight_decay"] and not group.get("decoupled_weight_decay", by_class) for group in groups)
        return "adam" if coupled else "adamw"
    name = type(optimizer).__name__.lower()
    return f"{name} of {type(optimizer).__module__}" if name in ("adam", "adamw") else name


def live_settings(source: TensorSource, optimizer: Any) -> dict[str, Any]:
    """Per-tensor hyperparameters are read at every step instead."""
    model, weights = source.model, source.weights()
    settings: dict[str, Any] = {
        "optimizer.name": optimizer_name(optimizer),
        "model.trainable_parameters": sum(weight.numel() for weight in weights.values() if weight.requires_grad),
    }
    settings["model.sharding"] = "fsdp1" if source.flattened else "fsdp2" if source.is_sharded else "none"
    if isinstance(optimizer, ZeroOptimizer):
        settings["model.sharding"] = f"zero{optimizer.stage}"
    if is_transformers(model):
        settings["model.loops"] = loop_count(model)
    dtypes = [tensor.dtype for tensor, _ in stepped_tensors(weights, optimizer).values() if tensor.requires_grad]
    if dtypes:
        settings["model.master_dtype"] = dtype_name(min(dtypes, key=lambda dtype: dtype.itemsize))
    return settings
