"""Group-relative advantages."""

from collections.abc import Sequence

import numpy as np

from rlqual.evidence.arrays import Floats

BASELINES = ("group_mean", "leave_one_out")
DEVIATIONS = ("group_sample", "group_population", "batch_sample", "leave_one_out_sample", "none")


def advantages(rewards: Sequence[float | None], groups: Sequence[int], baseline: str, std: str, eps: float) -> Floats:
    centred, divisors = centred_and_divisors(rewards, groups, baseline, std, eps)
    return centred / divisors


def centred_and_divisors(
    rewards: Sequence[float | None], groups: Sequence[int], baseline: str, std: str, eps: float
) -> tuple[Floats, Floats]:
    """An unscored sample (None) joins no statistic, and is centred to 0, as is a group of one."""
    scored = np.array([reward is not None for reward in rewards], dtype=bool)
    values = np.array([0.0 if reward is None else reward for reward in rewards])
    group_of = np.array(groups)
    centred, divisors = np.zeros(len(values)), np.ones(len(values))
    for group in set(groups):
        members = np.flatnonzero(scored & (group_of == group))
        if len(members) < 2:
            continue
        own = values[members]
        for place, member in enumerate(members):
            others = np.delete(own, place)
            if own.min() < own.max():
                centred[member] = own[place] - (others if baseline == "leave_one_out" else own).mean()
            divisors[member] = _divisor(std, own, others, values[scored], eps)
    return centred, divisors


def _divisor(std: str, group: Floats, others: Floats, batch: Floats, eps: float) -> float:
    if std == "none":
        return 1.0
    if std == "leave_one_out_sample":
        return float(others.std(ddof=1)) + eps if others.min() < others.max() else 1.0
    spread = batch.std(ddof=1) if std == "batch_sample" else group.std(ddof=int(std == "group_sample"))
    return float(spread) + eps or 1.0
