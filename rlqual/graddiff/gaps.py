"""How far two arms are apart at one stage."""

from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats

STAGES = ("prompts", "weights", "rollouts", "rewards", "advantages", "logprobs", "gradient", "update")


@dataclass(frozen=True)
class Gap:
    stage: str
    detail: str
    rounding: bool = False  # another order of the same sums explains it


def absolute_gaps(one: Floats, other: Floats) -> Floats:
    """NaN equals NaN here, and is infinitely far from any number."""
    same = (one == other) | (np.isnan(one) & np.isnan(other))
    return np.where(same, 0.0, np.nan_to_num(abs(one - other), nan=np.inf, posinf=np.inf))


def relative_gap(one: Floats, other: Floats) -> float:
    gap = float(np.linalg.norm(absolute_gaps(one, other)))
    size = max(float(np.linalg.norm(side[np.isfinite(side)])) for side in (one, other))
    return gap / size if size else np.inf if gap else 0.0
