"""The temperature at which a model gives some recorded log-probabilities."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from rlqual.evidence.arrays import Floats, Integers
from rlqual.models.forward import as_index, token_logprobs

_MOST_TOKENS = 64
_RANGE = (math.log(0.02), math.log(20.0))
_EXPLAINS = 0.2  # of the gap, at most this share may be left


def enough_for_a_fit(lengths: list[int]) -> int:
    """How many of these sequences to take."""
    return 1 + sum(total < _MOST_TOKENS for total in accumulate(lengths))


def fit_temperature(logits: Tensor, tokens: Integers, recorded: Floats, assumed: float) -> float | None:
    """`logits` is [token, vocabulary]. None unless another temperature than `assumed` explains most of the gap."""
    logits, ids = logits[:_MOST_TOKENS].detach(), as_index(tokens[:_MOST_TOKENS])
    target = torch.tensor(recorded[:_MOST_TOKENS], device=logits.device)

    def gap(temperature: float) -> float:
        return float((token_logprobs(logits, ids, temperature) - target).abs().mean())

    low, high = _RANGE
    for points in (25, *[7] * 12):  # each grid spans two steps of the one before
        step = (high - low) / (points - 1)
        best = min((low + step * point for point in range(points)), key=lambda log: gap(math.exp(log)))
        low, high = best - step, best + step
    found, left = float(f"{math.exp(best):.6g}"), gap(math.exp(best))
    # People choose round temperatures, and rounding noise should not hide that.
    found = next((near for digits in (1, 2, 3) if (near := round(found, digits)) and gap(near) <= 1.5 * left), found)
    return found if abs(found / assumed - 1) > 1e-3 and gap(found) <= _EXPLAINS * gap(assumed) else None
