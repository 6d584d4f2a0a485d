"""The optimizer, its schedule, and clipping."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from rlqual.recipe.schema import Arm
from rlqual.trainer.policy import trainable
from rlqual.trainer.sharding import own_part

if TYPE_CHECKING:
    from rlqual.trainer.worker import Worker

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


def accumulate(worker: "Worker", loss: Tensor) -> None:
    if loss.requires_grad:  # with nothing to train, the run goes on for the gates to judge
        loss.backward()


def reduce_gradients(worker: "Worker") -> None:
    if not worker.sharded:  # FSDP has summed them during the backward pass
        worker.team.sum_gradients(list(trainable(worker.model).values()))


@torch.no_grad()
def clip_gradients(worker: "Worker") -> None:
    gradients = [own_part(weight.grad) for weight in worker.model.parameters() if weight.grad is not None]
    if worker.clip_norm is None or not gradients:
        return
    # Row by row and then in float64: one float32 sum over millions of squares loses several digits.
    rows = (torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32) for gradient in gradients)
    square = torch.stack([norms.double().square().sum() for norms in rows]).sum().item()
    norm = math.sqrt(sum(worker.team.gather([square])) if worker.sharded else square)
    if not (scale := worker.clip_norm / (norm + 1e-6)) >= 1:
        torch._foreach_mul_(gradients, scale)


def step(worker: "Worker") -> None:
    worker.optimizer.step()
    worker.scheduler.step()
