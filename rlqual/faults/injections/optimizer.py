"""Faults in accumulating, reducing and clipping gradients, and in the optimizer and its schedule."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlqual.models.pretrained import load_model
from rlqual.recipe.schema import Arm
from rlqual.trainer.parts import Parts, accumulate, step
from rlqual.trainer.policy import build_scheduler, load_policy
from rlqual.trainer.worker import Worker


def zero_grad_each_microbatch() -> Parts:
    def clearing_first(worker: Worker, loss: Tensor) -> None:
        worker.optimizer.zero_grad()
        accumulate(worker, loss)

    return Parts(accumulate=clearing_first)


def gradients_not_reduced() -> Parts:
    def keep_local(worker: Worker) -> None:
        for gradient in _gradients(worker):
            gradient.mul_(worker.team.size)  # the size it has in a trainer that means to average the workers

    return Parts(reduce=keep_local)


def bf16_gradient_buffer() -> Parts:
    def into_narrow_buffer(worker: Worker, loss: Tensor) -> None:
        accumulate(worker, loss)
        for gradient in _gradients(worker):
            gradient.copy_(gradient.bfloat16())

    return Parts(accumulate=into_narrow_buffer)


def clip_counts_tied_twice() -> Parts:
    def clip(worker: Worker) -> None:
        assert worker.clip_norm is not None
        named = worker.model.state_dict(keep_vars=True).values()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in named if weight.grad is not None])
        torch.nn.utils.clip_grads_with_norm_(worker.model.parameters(), worker.clip_norm, norm)

    return Parts(clip=clip)


def _gradients(worker: Worker) -> list[Tensor]:
    return [weight.grad for weight in worker.model.parameters() if weight.grad is not None]


def adam_option_dropped() -> Parts:
    def without_epsilon(model: nn.Module, arm: Arm) -> Optimizer:
        given = arm.optimizer
        return torch.optim.AdamW(model.parameters(), given.lr, given.betas, weight_decay=given.weight_decay, fused=True)

    return Parts(build_optimizer=without_epsilon)


def adapter_frozen() -> Parts:
    def for_inference(arm: Arm, folder: Path) -> Any:
        from peft import PeftModel  # the other faults run on a host without it

        assert arm.model.lora is not None
        return PeftModel.from_pretrained(load_model(folder), str(arm.model.lora.path), torch_device="cpu")

    return Parts(load_policy=for_inference)


def bf16_update_rounded_away() -> Parts:
    def with_no_master_copy(arm: Arm, folder: Path) -> nn.Module:
        model = load_policy(arm, folder)
        for weight in model.parameters():  # as when loading in bfloat16, buffers stay as they are
            weight.data = weight.data.bfloat16()
        return model

    return Parts(load_policy=with_no_master_copy)


def schedule_runs_too_fast() -> Parts:
    def counting_rollouts(optimizer: Optimizer, arm: Arm) -> LRScheduler:
        rollouts = arm.training.updates // arm.training.updates_per_rollout
        return build_scheduler(optimizer, replace(arm, training=replace(arm.training, updates=rollouts)))

    return Parts(build_scheduler=counting_rollouts)


def decay_ignores_schedule() -> Parts:
    @torch.no_grad()
    def decaying_at_peak_rate(worker: Worker) -> None:
        for group in worker.optimizer.param_groups:
            for weight in group["params"]:  # AdamW itself applies the scheduled share
                weight.mul_(1 - (group["initial_lr"] - group["lr"]) * group["weight_decay"])
        step(worker)

    return Parts(step=decaying_at_peak_rate)
