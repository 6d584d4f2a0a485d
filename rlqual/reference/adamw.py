"""Clipping, learning-rate schedules and the AdamW step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlqual.evidence import Declaration, Floats


@dataclass(frozen=True)
class AdamSettings:
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    step: int  # from 1
    decoupled: bool = True
    bias_correction: bool = True  # this and the next are known mistakes, for diagnosis
    eps_inside_root: bool = False


class AdamState(NamedTuple):
    weight: Floats
    first: Floats
    second: Floats


def clip_factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def scheduled_rate(declared: Declaration, update: int, waited: int = 0) -> float | None:
    """The rate of `update`, counted from 1; None if it is not declared. The schedule has `waited` so many updates."""
    optimizer = declared.optimizer
    if optimizer.skipped_steps and update > optimizer.skipped_steps[0]:
        update += optimizer.skipped_steps[1]
    update -= waited
    if optimizer.rates is not None:
        return optimizer.rates[update - 1] if update <= len(optimizer.rates) else None
    if optimizer.lr is None or optimizer.schedule not in ("constant", "linear", "cosine"):
        return None
    done, warmup = update - 1, optimizer.warmup_updates
    if done < warmup:
        return optimizer.lr * done / warmup
    progress = min(1.0, (done - warmup) / max(1, (optimizer.schedule_updates or declared.updates) - warmup))
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.lr * factors[optimizer.schedule]


def adam_moments(before: AdamState, gradient: Floats, settings: AdamSettings) -> tuple[Floats, Floats]:
    if not settings.decoupled:
        gradient = gradient + settings.weight_decay * before.weight
    beta1, beta2 = settings.betas
    return beta1 * before.first + (1 - beta1) * gradient, beta2 * before.second + (1 - beta2) * gradient**2


def adam_weight(weight: Floats, first: Floats, second: Floats, settings: AdamSettings) -> Floats:
    """The new weight, from the old one and the new moments."""
    if settings.bias_correction:
        first = first / (1 - settings.betas[0] ** settings.step)
        second = second / (1 - settings.betas[1] ** settings.step)
    decay = settings.weight_decay * weight if settings.decoupled else 0.0
    root = np.sqrt(second + settings.eps) if settings.eps_inside_root else np.sqrt(second) + settings.eps
    return weight - settings.lr * (first / root + decay)


def adam_step(before: AdamState, gradient: Floats, settings: AdamSettings) -> AdamState:
    first, second = adam_moments(before, gradient, settings)
    return AdamState(adam_weight(before.weight, first, second, settings), first, second)
