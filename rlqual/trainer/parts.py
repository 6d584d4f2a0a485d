"""The trainer's parts. A test or the fault catalogue swaps one with `dataclasses.replace(Parts(), name=...)`."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlqual.evidence.trajectories import Trajectory
from rlqual.packets import Row
from rlqual.recipe.schema import Arm, Objective
from rlqual.rewards import Completion
from rlqual.rewards.shaping import Shaping, parse_shaping
from rlqual.trainer import checkpoints, logprobs, losses, policy
from rlqual.trainer.batches import PaddedBatch, pad_samples
from rlqual.trainer.losses import Count, group_advantages, token_weights
from rlqual.trainer.policy import trainable
from rlqual.trainer.sampler import SamplerSettings, generate
from rlqual.trainer.task import DataOrder, Task, encode_prompt, sampler_settings, score
from rlqual.trainer.team import Team, own_part, share
from rlqual.trainer.worker import Worker

Generate = Callable[[nn.Module, Sequence[list[int]], Sequence[int], SamplerSettings], list[Trajectory]]


def stream_seeds(worker: Worker, count: int) -> list[int]:
    """For a whole rollout, and the same on every worker, so a sample does not depend on who draws it."""
    return torch.randint(2**53, (count,), generator=worker.generator).tolist()


def collate(worker: Worker, samples: Sequence[Trajectory]) -> PaddedBatch:
    prompts = [worker.task.prompt_tokens[sample.prompt_id] for sample in samples]
    pad, masked = worker.task.pad_token, worker.objective.mask_truncated
    return pad_samples(prompts, samples, pad=pad, mask_truncated=masked, device=worker.device)


def weigh_update(worker: Worker, counts: Sequence[Count]) -> list[float]:
    return token_weights(counts, worker.objective)


def accumulate(worker: Worker, loss: Tensor) -> None:
    if loss.requires_grad:  # with nothing to train, the run goes on for the gates to judge
        loss.backward()


def reduce_gradients(worker: Worker) -> None:
    if not worker.sharded:  # FSDP has summed them during the backward pass
        worker.team.sum_gradients(list(trainable(worker.model).values()))


@torch.no_grad()
def clip_gradients(worker: Worker) -> None:
    gradients = [own_part(weight.grad) for weight in worker.model.parameters() if weight.grad is not None]
    if worker.clip_norm is None or not gradients:
        return
    # Row by row and then in float64: one float32 sum over millions of squares loses several digits.
    rows = (torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32) for gradient in gradients)
    square = torch.stack([norms.double().square().sum() for norms in rows]).sum().item()
    norm = math.sqrt(sum(worker.team.gather([square])) if worker.sharded else square)
    scale = worker.clip_norm / (norm + 1e-6)
    if scale < 1 or math.isnan(scale):
        torch._foreach_mul_(gradients, scale)


def step(worker: Worker) -> None:
    worker.optimizer.step()
    worker.scheduler.step()


@dataclass(frozen=True)
class Parts:
    # Start-up
    encode_prompt: Callable[[Any, Row], list[int]] = encode_prompt
    load_policy: Callable[[Arm, Path], nn.Module] = policy.load_policy
    build_reference: Callable[[nn.Module], nn.Module] = policy.frozen_copy
    build_optimizer: Callable[[nn.Module, Arm], Optimizer] = policy.build_optimizer
    build_scheduler: Callable[[Optimizer, Arm], LRScheduler] = policy.build_scheduler
    loss_settings: Callable[[Arm], Objective] = losses.loss_settings

    # A rollout
    data_order: Callable[[Sequence[str], bool, int], DataOrder] = DataOrder
    stream_seeds: Callable[[Worker, int], list[int]] = stream_seeds
    share: Callable[[int, Team], Sequence[int]] = share
    sampler_settings: Callable[[Task], SamplerSettings] = sampler_settings
    sync_sampler: Callable[[nn.Module, Mapping[str, Tensor]], None] = policy.copy_weights
    generate: Generate = generate
    score: Callable[[Task, list[Completion]], list[float | None]] = score
    parse_shaping: Callable[[Mapping[str, Any]], Shaping] = parse_shaping
    advantages: Callable[[Sequence[float | None], Sequence[int], Objective], list[float]] = group_advantages

    # An update
    collate: Callable[[Worker, Sequence[Trajectory]], PaddedBatch] = collate
    token_weights: Callable[[Worker, Sequence[Count]], list[float]] = weigh_update
    score_tokens: Callable[[nn.Module, PaddedBatch, logprobs.Scoring], logprobs.Scores] = logprobs.score_tokens
    loss: Callable[[losses.LossInputs, Tensor, Objective], Tensor] = losses.micro_batch_loss
    accumulate: Callable[[Worker, Tensor], None] = accumulate
    reduce: Callable[[Worker], None] = reduce_gradients
    clip: Callable[[Worker], None] = clip_gradients
    step: Callable[[Worker], None] = step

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
