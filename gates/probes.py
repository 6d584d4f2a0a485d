"""An update's probes, tensor by tensor, in float64."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats, Integers, Probes
from rlqual.evidence.records import TensorStep, Update
from rlqual.reference.adamw import AdamState
from rlqual.reference.tolerances import unit_in_last_place


@dataclass(frozen=True)
class ProbedTensor:
    record: TensorStep
    index: Integers
    gradient: Floats
    clipped: Floats
    before: AdamState
    after: AdamState

    @property
    def ulp(self) -> Floats:
        return unit_in_last_place(np.maximum(abs(self.before.weight), abs(self.after.weight)), self.record.dtype)


def probed_tensors(update: Update, probes: Probes) -> Iterator[ProbedTensor]:
    bounds = np.searchsorted(probes.tensor, np.arange(len(update.tensors) + 1))
    values = np.array(
        [
            *(probes.gradient, probes.clipped),
            *(probes.weight_before, probes.first_before, probes.second_before),
            *(probes.weight_after, probes.first_after, probes.second_after),
        ],
        dtype=float,
    )
    for record, start, end in zip(update.tensors, bounds, bounds[1:], strict=False):
        own = values[:, start:end]
        if end > start:
            yield ProbedTensor(
                record, probes.index[start:end], own[0], own[1], AdamState(*own[2:5]), AdamState(*own[5:])
            )
