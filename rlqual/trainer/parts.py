"""The trainer's parts. A test or the fault catalogue swaps one with `dataclasses.replace(Parts(), name=...)`."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlqual.evidence.trajectories import Trajectory
from rlqual.packets import Row
from rlqual.recipe.schema import Arm, Objective
from rlqual.rewards import Completion
from rlqual.rewards.shaping import Shaping, parse_shaping
from rlqual.trainer import aggregation, batches, checkpoints, data, logprobs, losses, policy, steps
from rlqual.trainer.advantages import group_advantages
from rlqual.trainer.optimizer import build_optimizer, build_scheduler
from rlqual.trainer.sampler import SamplerSettings, generate
from rlqual.trainer.task import Task, encode_prompt, sampler_settings, score
from rlqual.trainer.team import Team, share
from rlqual.trainer.worker import Worker

Generate = Callable[[nn.Module, Sequence[list[int]], Sequence[int], SamplerSettings], list[Trajectory]]


@dataclass(frozen=True)
class Parts:
    # Start-up
    encode_prompt: Callable[[Any, Row], list[int]] = encode_prompt
    load_policy: Callable[[Arm, Path], nn.Module] = policy.load_policy
    build_reference: Callable[[nn.Module], nn.Module] = policy.frozen_copy
    build_optimizer: Callable[[nn.Module, Arm], Optimizer] = build_optimizer
    build_scheduler: Callable[[Optimizer, Arm], LRScheduler] = build_scheduler
    loss_settings: Callable[[Arm], Objective] = losses.loss_settings

    # A rollout
    data_order: Callable[[Sequence[str], bool, int], data.DataOrder] = data.DataOrder
    stream_seeds: Callable[[Worker, int], list[int]] = steps.stream_seeds
    share: Callable[[int, Team], Sequence[int]] = share
    sampler_settings: Callable[[Task], SamplerSettings] = sampler_settings
    sync_sampler: Callable[[nn.Module, Mapping[str, Tensor]], None] = policy.copy_weights
    generate: Generate = generate
    score: Callable[[Task, list[Completion]], list[float | None]] = score
    parse_shaping: Callable[[Mapping[str, Any]], Shaping] = parse_shaping
    advantages: Callable[[Sequence[float | None], Sequence[int], Objective], list[float]] = group_advantages

    # An update
    collate: Callable[[Worker, Sequence[Trajectory]], batches.PaddedBatch] = steps.collate
    token_weights: Callable[[Worker, Sequence[aggregation.Count]], list[float]] = steps.weigh_update
    score_tokens: Callable[[nn.Module, batches.PaddedBatch, logprobs.Scoring], logprobs.Scores] = logprobs.score_tokens
    loss: Callable[[losses.LossInputs, Tensor, Objective], Tensor] = losses.micro_batch_loss
    accumulate: Callable[[Worker, Tensor], None] = steps.accumulate
    reduce: Callable[[Worker], None] = steps.reduce_gradients
    clip: Callable[[Worker], None] = steps.clip_gradients
    step: Callable[[Worker], None] = steps.step

    # The end of a phase, and the start of the next
    save: Callable[[Worker, Path], None] = checkpoints.save
    restore: Callable[[Worker, Path], None] = checkpoints.restore
    generate_heldout: Generate = generate
    export: Callable[[nn.Module, Path], None] = policy.export
    load_export: Callable[[Arm, Path], nn.Module] = policy.load_export


def load_parts(factory: str | None) -> Parts:
    """`module:name` calls `name()`, and `module:name:argument` calls `name(argument)`."""
    if factory is None:
        return Parts()
    module, name, *argument = factory.split(":", 2)
    parts: Parts = getattr(importlib.import_module(module), name)(*argument)
    return parts
