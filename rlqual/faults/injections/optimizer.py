"""Faults in the optimizer and its schedule."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlqual.models.pretrained import load_model
from rlqual.recipe.schema import Arm
from rlqual.trainer.optimizer import build_scheduler
from rlqual.trainer.parts import Parts
from rlqual.trainer.policy import load_policy
from rlqual.trainer.steps import step
from rlqual.trainer.worker import Worker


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
