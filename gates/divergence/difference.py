"""One difference between two runs, and the measures of its size."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from rlqual.evidence import Floats

# In their order within an update. The last is what a resume must bring back, and runs of two setups need not share.
STAGES = ("prompts", "weights", "rollouts", "rewards", "advantages", "logprobs", "gradient", "update", "state")


class Excuse(Enum):
    """The least that explains a difference."""

    LAYOUT = 1  # the same work, which is ordered, named or recorded otherwise
    ROUNDING = 2  # another order of the same sums
    CHANCE = 3  # a stack that does not repeat itself
    NONE = 4


@dataclass(frozen=True)
class Difference:
    stage: str
    topic: str  # what differs within the stage, which selects the advice
    detail: str  # "it" is the second run
    excuse: Excuse = Excuse.CHANCE
    update: int = 0  # set by the walk


def rounding_if(small: bool) -> Excuse:
    return Excuse.ROUNDING if small else Excuse.CHANCE


def value_key(values: ArrayLike | None) -> bytes | None:
    """Equal for the same bits, and for any NaN."""
    if values is None:
        return None
    array = np.asarray(values, float)
    return np.where(np.isnan(array), np.nan, array).tobytes()


def absolute_gaps(one: ArrayLike, other: ArrayLike) -> Floats:
    """NaN equals NaN here, and is infinitely far from any number."""
    ours, theirs = np.asarray(one, float), np.asarray(other, float)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(same, 0.0, np.nan_to_num(abs(ours - theirs), nan=np.inf, posinf=np.inf))


def relative_gap(one: Floats, other: Floats) -> float:
    gap = float(np.linalg.norm(absolute_gaps(one, other)))
    size = max(float(np.linalg.norm(side[np.isfinite(side)])) for side in (one, other))
    if not size:
        return np.inf if gap else 0.0
    return gap / size
