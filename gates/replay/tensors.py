"""The part of gradient-replay that judges each tensor alone, as a small one weighs nothing in the whole."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlqual.evidence.arrays import Floats
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.phrases import some
from rlqual.gates.replay.hypotheses import Hypothesis, fit_gradient
from rlqual.reference.tolerances import USELESS_RESIDUAL

MARGIN = 20  # times the whole's tolerance: a tensor has few probes, and some are far noisier than the whole


@dataclass(frozen=True)
class _Tensors:
    """The arrays are [tensor]."""

    errors: Floats  # relative
    tolerance: float
    wrong: NDArray[np.bool_]


def check_tensors(case: Case, batch: TrainedBatch, declared: Hypothesis, rank: int) -> None:
    found = _compare(batch, declared, rank)
    near = case.within(
        "tensor_residual", found.errors.max(), "tensor_tolerance", min(found.tolerance, USELESS_RESIDUAL)
    )
    if odd := _names(batch, found.wrong):
        raise Failed(
            batch.step,
            f"the gradient is right as a whole, but not in {len(odd)} tensors ({some(odd, 3)})",
            "Look for a detach, a hook or a missed reduction that concerns these tensors.",
        )
    if not near:
        raise Unmeasured(
            f"in update {batch.step.index} the gradient of {some(_names(batch, found.errors > USELESS_RESIDUAL), 3)} "
            f"is up to {found.errors.max():.0%} off, which a fault or this dtype's rounding may cause; try float32"
        )


def odd_tensors(batch: TrainedBatch, declared: Hypothesis, rank: int) -> list[str]:
    return _names(batch, _compare(batch, declared, rank).wrong)


def _compare(batch: TrainedBatch, declared: Hypothesis, rank: int) -> _Tensors:
    witnessed = batch.witnessed
    if witnessed is None:
        raise Unmeasured("the update was not witnessed")

    def sums(values: Floats) -> Floats:
        return np.bincount(witnessed.tensor_of_column, weights=values).astype(float)

    weights = batch.term_weights(declared.weights, declared.objective)
    expected, observed = witnessed.prediction(weights), witnessed.observed[rank]
    due, held = np.sqrt(sums(expected**2)), np.sqrt(sums(observed**2))
    size = np.maximum(due, np.sqrt(sums(witnessed.squares_apart(weights))))
    floor = 0.01 * np.median(size[size > 0]) if size.any() else 0.0  # some gradients are 0 but for rounding
    error = np.sqrt(sums((observed - expected) ** 2))
    errors = np.where(error == 0, 0.0, error / (size + floor))
    tolerance = MARGIN * fit_gradient(batch, declared, rank).tolerance
    # No rounding turns a solid gradient to 0, or turns it round at its full size.
    solid = due > 0.1 * size + floor
    negated = (np.sqrt(sums((observed + expected) ** 2)) < 0.2 * error) & (sums((expected != 0).astype(float)) >= 8)
    return _Tensors(errors, tolerance, ~(errors <= tolerance) | (solid & ((held == 0) | negated)))


def _names(batch: TrainedBatch, chosen: NDArray[np.bool_]) -> list[str]:
    return [batch.step.shares[0].tensors[tensor].name for tensor in np.flatnonzero(chosen)]
