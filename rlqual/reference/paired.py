"""A confidence interval for the mean of paired differences, by inverting the sign-flip test."""

import math

import numpy as np

from rlqual.evidence import Floats

CONFIDENCE = 0.95
FEWEST_PAIRS = 6  # with fewer, even differences that all agree in sign are within chance
_EXACT_PAIRS = 14


def paired_interval(differences: Floats) -> tuple[float, float]:
    """The means of the subsets cut the line into parts that are equally likely to hold the true mean.

    That needs only differences symmetric about it, as they are when before and after are exchangeable.
    """
    pairs = len(differences)
    if pairs < FEWEST_PAIRS:
        return -math.inf, math.inf
    if pairs <= _EXACT_PAIRS:
        subsets = (np.arange(1, 2**pairs)[:, None] >> np.arange(pairs)) & 1
        means = subsets @ differences / subsets.sum(axis=1)
    else:
        random = np.random.default_rng(0)
        draws = (random.random(pairs) < 0.5 for _ in range(2**_EXACT_PAIRS))
        means = np.array([differences[draw].mean() for draw in draws if draw.any()])
    means.sort()
    outside = int((len(means) + 1) * (1 - CONFIDENCE) / 2)
    return float(means[outside - 1]), float(means[-outside])
