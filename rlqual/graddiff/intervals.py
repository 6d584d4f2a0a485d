"""Student's and Welch's intervals over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlqual.reference.paired import CONFIDENCE

FEWEST_SEEDS = 3  # a side; two say next to nothing of the spread


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None  # None: too few seeds


def mean_of(values: Sequence[float]) -> Estimate:
    return _estimate(float(np.mean(values)), [values])


def difference_of(one: Sequence[float], other: Sequence[float]) -> Estimate:
    """The second less the first. Seeds are not paired: the question is whether another seed could give the gap."""
    return _estimate(float(np.mean(other) - np.mean(one)), [one, other])


def t_quantile(freedom: float) -> float:
    """Two-sided. With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def _estimate(mean: float, samples: list[Sequence[float]]) -> Estimate:
    if min(map(len, samples)) < FEWEST_SEEDS or not math.isfinite(mean):
        return Estimate(mean, None)
    shares = np.array([np.var(values, ddof=1) / len(values) for values in samples])
    if not shares.any():
        return Estimate(mean, (mean, mean))
    freedom = 1 / np.sum((shares / shares.sum()) ** 2 / [len(values) - 1 for values in samples])
    half = t_quantile(float(freedom)) * math.sqrt(shares.sum())
    return Estimate(mean, (mean - half, mean + half))
