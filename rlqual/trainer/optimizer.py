"""The optimizer and its schedule."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from rlqual.recipe.schema import Arm
from rlqual.trainer.policy import trainable

LOOP_MIX_RATE = 10.0  # times the model's


def is_loop_mix(name: str) -> bool:
    return name.rpartition(".")[2] == "loop_mix"


def build_optimizer(model: nn.Module, arm: Arm) -> Optimizer:
    settings, weights = arm.optimizer, trainable(model)
    groups: list[dict[str, Any]] = [{"params": [weight for name, weight in weights.items() if not is_loop_mix(name)]}]
    if mix := [weight for name, weight in weights.items() if is_loop_mix(name)]:
        groups.append({"params": mix, "lr": LOOP_MIX_RATE * settings.lr, "weight_decay": 0.0})
    if settings.name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, weight_decay=settings.weight_decay)
    betas = float(settings.betas[0]), float(settings.betas[1])
    return torch.optim.AdamW(
        groups, lr=settings.lr, betas=betas, eps=settings.eps, weight_decay=settings.weight_decay, fused=True
    )


def build_scheduler(optimizer: Optimizer, arm: Arm) -> LRScheduler:
    schedule, warmup, updates = arm.optimizer.schedule, arm.optimizer.warmup_updates, arm.training.updates

    def factor(done: int) -> float:
        if done < warmup:
            return done / warmup
        progress = min(1.0, (done - warmup) / max(1, updates - warmup))
        return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]

    return LambdaLR(optimizer, factor)
