"""The array records, saved as safetensors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]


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


@dataclass(frozen=True)
class RowGradients:
    """Each trained row's own gradient by term, summed over its tokens, with no coefficient or normaliser."""

    columns: Integers  # [column], indices into the update's probes
    reward: Floats  # [row, column]
    kl: Floats
    entropy: Floats
