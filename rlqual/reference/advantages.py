"""The built-in estimator: group-relative advantages, by a baseline and a deviation."""

from collections.abc import Callable, Sequence

import numpy as np

from rlqual.evidence import DeclaredObjective, Floats, Integers
from rlqual.reference.formulas import estimator
from rlqual.reference.tolerances import fits_16_bits


def _spread_of_the_others(group: Floats, batch_spread: float, eps: float) -> Floats:
    """No division where the others are equal."""
    count, gaps = len(group), group - group.mean()
    if count < 3 or group.min() == group.max():
        return np.ones(count)
    squares = gaps @ gaps - gaps**2 * count / (count - 1)
    divisors = np.sqrt(np.maximum(squares, 0.0) / (count - 2)) + eps
    # Only without the farthest can the others be equal, or so near that the subtraction above loses its digits.
    farthest = np.argmax(abs(gaps))
    others = np.delete(group, farthest)
    divisors[farthest] = others.std(ddof=1) + eps if others.min() < others.max() else 1.0
    return np.asarray(divisors)


# Each is of one group's rewards. A divisor also gets the whole batch's deviation, and the epsilon.
BASELINES: dict[str, Callable[[Floats], Floats | float]] = {
    "group_mean": lambda group: float(group.mean()),
    "leave_one_out": lambda group: (group.sum() - group) / (len(group) - 1),
}
DEVIATIONS: dict[str, Callable[[Floats, float, float], Floats | float]] = {
    "group_sample": lambda group, _, eps: float(group.std(ddof=1)) + eps or 1.0,
    "group_population": lambda group, _, eps: float(group.std()) + eps or 1.0,
    "batch_sample": lambda _, batch_spread, eps: batch_spread + eps or 1.0,
    "leave_one_out_sample": _spread_of_the_others,
    "none": lambda *_: 1.0,
    "batch_advantages": lambda *_: 1.0,  # the deviation of the centred rewards, which is taken once all are known
}


@estimator("group_relative")
def group_relative(rewards: Floats, groups: Integers, objective: DeclaredObjective) -> Floats:
    scores = [None if np.isnan(reward) else reward for reward in rewards]
    baseline, std = str(objective.baseline), str(objective.std)
    centred, divisors = centred_and_divisors(scores, groups, baseline, std, objective.std_eps)
    return centred / divisors


def scored_groups(rewards: Sequence[float | None], groups: Sequence[int] | Integers) -> list[list[int]]:
    """The places of each group's scored samples."""
    members: dict[int, list[int]] = {}
    for at, reward in enumerate(rewards):
        if reward is not None:
            members.setdefault(groups[at], []).append(at)
    return list(members.values())


def centred_and_divisors(
    rewards: Sequence[float | None], groups: Sequence[int] | Integers, baseline: str, std: str, eps: float
) -> tuple[Floats, Floats]:
    """An unscored sample (None) joins no statistic, and is centred to 0, as is a group of one."""
    scored = [reward for reward in rewards if reward is not None]
    values = np.array(rewards, float)
    batch_spread = float(np.array(scored, float).std(ddof=1)) if len(scored) > 1 else 0.0
    centred, divisors = np.zeros(len(values)), np.ones(len(values))
    for members in scored_groups(rewards, groups):
        group = values[members]
        if len(group) > 1:
            divisors[members] = DEVIATIONS[std](group, batch_spread, eps)
        if group.min() < group.max():
            centred[members] = group - BASELINES[baseline](group)
    if std == "batch_advantages" and len(scored) > 1:
        divisors[:] = float(centred[~np.isnan(values)].std(ddof=1)) + eps or 1.0
    return centred, divisors


def normalized_then_summed(
    by_function: Sequence[Sequence[float | None]], weights: Sequence[float], groups: Sequence[int], eps: float
) -> tuple[Floats, float]:
    """Each function's scores are normalized within their groups. With the most that this multiplies a score by."""
    total, gains = np.zeros(len(groups)), np.zeros(len(groups))
    for scores, weight in zip(by_function, weights, strict=True):
        centred, divisors = centred_and_divisors(scores, groups, "group_mean", "group_sample", eps)
        total += weight * centred / divisors
        sizes = abs(np.nan_to_num(np.array(scores, float)))
        for members in scored_groups(scores, groups):
            is_exact = len(members).bit_count() == 1 and fits_16_bits(sizes[members]) and not centred[members].any()
            gains[members] += 0 if is_exact else abs(weight) * sizes[members].max() / divisors[members]
    return total, float(gains.max(initial=0))
