"""An update's probes, tensor by tensor and in float64, and the steps in them that are too small for their dtype."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlqual.evidence import Floats, Integers, Probes, TensorStep, Update, joined
from rlqual.reference.adamw import AdamSettings, AdamState, adam_weight
from rlqual.reference.tolerances import epsilon, unit_in_last_place


@dataclass(frozen=True)
class ProbedTensor:
    record: TensorStep
    index: Integers
    gradient: Floats
    clipped: Floats
    before: AdamState
    after: AdamState
    spacing: Floats  # [moment, probe]; 0 unless the moments are quantised

    @property
    def ulp(self) -> Floats:
        return unit_in_last_place(np.maximum(abs(self.before.weight), abs(self.after.weight)), self.record.dtype)


def probed_tensors(update: Update, probes: Probes) -> Iterator[ProbedTensor]:
    bounds = np.searchsorted(probes.tensor, np.arange(len(update.tensors) + 1))
    before = probes.weight_before, probes.first_before, probes.second_before
    after = probes.weight_after, probes.first_after, probes.second_after
    spacing = [
        np.zeros(len(probes.index)) if own is None else own for own in (probes.first_spacing, probes.second_spacing)
    ]
    values = np.array([probes.gradient, probes.clipped, *before, *after, *spacing], dtype=float)
    for record, start, end in zip(update.tensors, bounds, bounds[1:], strict=False):
        own = values[:, start:end]
        if end > start:
            states = AdamState(*own[2:5]), AdamState(*own[5:8])
            yield ProbedTensor(record, probes.index[start:end], own[0], own[1], *states, own[8:])


@dataclass(frozen=True)
class Rounding:
    """Over the probes that Adam means to move."""

    dtype: str
    peak: float  # a warm-up may start below rounding, so this is the rate that counts
    unchanged: float  # the share that this step left as it was
    would_move: float  # the share that a step at the peak rate would change
    rate_needed: float  # to change half of them

    @property
    def cause(self) -> str:
        return (
            f"the update is lost to {self.dtype} rounding. At the peak rate of {self.peak:g} only "
            f"{self.would_move:.1%} of the weights would move: for the rest a step is less than half the way to the "
            f"next {self.dtype} number, so it is dropped in every update and never adds up. Here Adam's moments "
            f"change, but {self.unchanged:.0%} of the weights are unchanged"
        )

    @property
    def advice(self) -> str:
        if epsilon(self.dtype) == epsilon("float32"):
            return f"Raise optimizer.lr; half of the weights move from {self.rate_needed:.1g} on."
        return (
            "Let the optimizer step float32 weights: load the model with dtype=torch.float32, and run the forward "
            f"pass under torch.autocast. In {self.dtype}, half of the weights move only from a rate of "
            f"{self.rate_needed:.1g}."
        )


def rounding_of(tensors: Sequence[ProbedTensor], declared_rate: float | None) -> Rounding | None:
    stepped = [tensor for tensor in tensors if tensor.record.lr and tensor.record.betas]
    unchanged, needed, peaks = [], [], []
    for tensor in stepped:
        record, after = tensor.record, tensor.after
        unit = AdamSettings(1.0, record.betas or (0, 0), record.eps or 0.0, 0.0, record.step_after or 1)
        direction = abs(adam_weight(np.zeros(len(tensor.index)), after.first, after.second, unit))
        meant = direction > 0.01
        unchanged.append((after.weight == tensor.before.weight)[meant])
        needed.append((tensor.ulp / 2 / direction)[meant])
        peaks.append(np.full(meant.sum(), max(record.lr or 0.0, declared_rate or 0.0)))
    still, rates, peak = map(joined, (unchanged, needed, peaks))
    if not len(still):
        return None
    dtype = max((tensor.record.dtype for tensor in stepped), key=epsilon)
    return Rounding(
        dtype, float(peak.max()), float(still.mean()), float((peak >= rates).mean()), float(np.median(rates))
    )
