"""Arrays, and the records that hold nothing else."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]


def floats(values: Any) -> Floats:
    """As evidence holds them."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def integers(values: Any) -> Integers:
    return np.asarray(values, np.int32)


def joined(arrays: Iterable[Floats | None]) -> Floats:
    """Those that are there, end to end and in float64."""
    return np.concatenate([np.zeros(0), *(array for array in arrays if array is not None)])


@dataclass(frozen=True)
class Probes:
    """Some coordinates of every tensor in one update; each array is [probe]. Absent values are 0."""

    tensor: Integers  # index into `Update.tensors`
    index: Integers  # into the flattened tensor
    gradient: Floats  # before clipping
    clipped: Floats  # as the optimizer read it
    weight_before: Floats
    weight_after: Floats
    first_before: Floats  # Adam's moments
    first_after: Floats
    second_before: Floats
    second_after: Floats
    first_spacing: Floats | None = None  # of quantised moments: how far the next value that they can take lies
    second_spacing: Floats | None = None


@dataclass(frozen=True)
class RowGradients:
    """Each replayed row's own gradient by term, summed over its tokens, with no coefficient or normaliser."""

    columns: Integers  # [column], indices into the update's probes
    reward: Floats  # [row, column]
    kl: Floats
    entropy: Floats


@dataclass(frozen=True)
class PassGradients:
    """What each backward pass of one worker added to the gradient, before any reduction over workers."""

    columns: Integers  # [column], indices into the update's probes
    of_micro_batch: Integers  # [micro-batch]: its pass, or -1 if it had none. One pass may serve several
    gradients: Floats  # [pass, column]


@dataclass(frozen=True)
class ReferenceProbes:
    """Of a KL reference that moves, as one update's loss met it. Each array is [probe], at fixed coordinates."""

    reference: Floats
    policy: Floats
    epsilon: Floats  # of the reference's dtype
