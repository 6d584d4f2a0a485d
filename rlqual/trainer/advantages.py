"""Group-relative advantages."""

import math
from collections import defaultdict
from collections.abc import Sequence

from rlqual.recipe.schema import Objective


def group_advantages(rewards: Sequence[float | None], groups: Sequence[int], objective: Objective) -> list[float]:
    """An unscored sample gets 0 and enters no statistic. A non-finite reward spoils its group, for all to see."""
    members: dict[int, dict[int, float]] = defaultdict(dict)
    for index, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        if reward is not None:
            members[group][index] = reward
    batch_std = _std([reward for reward in rewards if reward is not None], correction=1)
    advantages = [0.0] * len(rewards)
    for scored in members.values():
        for index, advantage in zip(scored, _of_group(list(scored.values()), batch_std, objective), strict=True):
            advantages[index] = advantage
    return advantages


def _of_group(rewards: list[float], batch_std: float, objective: Objective) -> list[float]:
    count = len(rewards)
    if not all(map(math.isfinite, rewards)):
        return [math.nan] * count
    if min(rewards) == max(rewards):
        return [0.0] * count
    mean = sum(rewards) / count
    stretch = count / (count - 1) if objective.baseline == "leave_one_out" else 1.0
    match objective.std:
        case "group_sample":
            stds = [_std(rewards, correction=1)] * count
        case "group_population":
            stds = [_std(rewards, correction=0)] * count
        case "batch_sample":
            stds = [batch_std] * count
        case "leave_one_out_sample":
            stds = [_std(rewards[:index] + rewards[index + 1 :], correction=1) for index in range(count)]
        case "none":
            stds = [0.0] * count
    divisors = [std + objective.std_eps if std else 1.0 for std in stds]
    return [stretch * (reward - mean) / divisor for reward, divisor in zip(rewards, divisors, strict=True)]


def _std(values: list[float], correction: int) -> float:
    """Exactly 0 for equal values, whose mean may round."""
    if len(set(values)) < 2:
        return 0.0
    mean = sum(values) / len(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - correction)
