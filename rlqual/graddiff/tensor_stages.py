"""The last two stages: the gradient before clipping, and what the optimizer made of it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.views import Step
from rlqual.gates.divergence import state_differences
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.phrases import some
from rlqual.gates.probes import ProbedTensor
from rlqual.graddiff.gaps import Gap, absolute_gaps, relative_gap
from rlqual.graddiff.shared_probes import TensorPair, by_layer, plain_name
from rlqual.reference.tolerances import SLOPE

_ONE_TENSOR = 20  # times the tolerance: a tensor alone is noisier than the whole
_SETTINGS = {"lr": "learning rate", "weight_decay": "weight decay", "betas": "betas", "eps": "epsilon"}


def gradient_gaps(one: Step, other: Step, tensors: dict[str, TensorPair], tolerance: float) -> Iterator[Gap]:
    norms, other_norms = (
        {plain_name(t.name): t.gradient_norm for t in step.shares[0].tensors if t.gradient_norm is not None}
        for step in (one, other)
    )
    if alone := [
        name for name, norm in (norms | other_norms).items() if norm and (name in norms) != (name in other_norms)
    ]:
        yield Gap("gradient", f"{len(alone)} tensors have a gradient on one side only ({some(alone, 2)})")
    sizes, other_sizes = (np.array([side[n] for n in norms if n in other_norms]) for side in (norms, other_norms))
    gap = max(relative_gap(sizes, other_sizes), relative_gap(*_joined(tensors, lambda tensor: tensor.gradient)))
    if not gap:
        return
    whole = by_layer(tensors)[-1]
    relation = f"cosine {whole.cosine:.6f}, scale {whole.scale:.6g}" if whole.cosine is not None else "one is zero"
    detail = f"a relative gap of {gap:.2g} (rounding: {tolerance:.2g}); {relation}"
    yield Gap("gradient", detail, rounding=gap <= tolerance)
    if tensors and (odd := _odd_tensors(tensors, lambda tensor: tensor.gradient, tolerance)):
        yield Gap("gradient", f"it agrees as a whole, but not in {len(odd)} tensors ({some(odd, 2)})")


def slope_gaps(one: TrainedBatch, other: TrainedBatch) -> Iterator[Gap]:
    """On bit-equal log-probabilities the loss's slopes show what a 16-bit gradient's rounding would hide."""
    ours, theirs = one.recorded_slopes, other.recorded_slopes
    if ours is None or theirs is None or max(one.loss_epsilon, other.loss_epsilon) > SLOPE:
        return
    if (
        [row.trained for row in one.step.rows] == [row.trained for row in other.step.rows]
        and ours.any()
        and theirs.any()
    ):
        gap = relative_gap(*(side.sum(axis=0) / np.linalg.norm(side.sum(axis=0)) for side in (ours, theirs)))
        if gap > SLOPE:
            yield Gap("gradient", f"the losses weigh the same tokens differently (a relative gap of {gap:.2g})")


def update_gaps(one: Step, other: Step, tensors: dict[str, TensorPair], tolerance: float | None) -> Iterator[Gap]:
    """With no tolerance, all that the step read was equal bit for bit, and so must be all that it wrote."""
    first, second = one.shares[0], other.shares[0]
    if first.optimizer != second.optimizer and first.optimizer and second.optimizer:
        yield Gap("update", f"the optimizer is {first.optimizer} against {second.optimizer}")
    for name, (ours, theirs) in tensors.items():
        for key, meaning in _SETTINGS.items():
            values = [getattr(tensor.record, key) for tensor in (ours, theirs)]
            if None not in values and not np.allclose(values[0], values[1], rtol=1e-6, atol=0):
                yield Gap("update", f"the {meaning} is {values[0]} against {values[1]} (first in {name})")
                return
    views: dict[str, Callable[[ProbedTensor], Floats]] = {
        "the clipped gradients": lambda tensor: tensor.clipped,
        "Adam's first moments": lambda tensor: tensor.after.first,
        "Adam's second moments": lambda tensor: np.sqrt(abs(tensor.after.second)),
    }
    for what, view in views.items():
        if gap := relative_gap(*_joined(tensors, view)):
            yield Gap("update", f"{what} have a relative gap of {gap:.2g}", rounding=gap <= 2 * (tolerance or 0))
    yield from _step_gaps(tensors, tolerance)
    if first.state and second.state and first.state.weights.keys() == second.state.weights.keys():
        for topic, detail in state_differences(first.state, second.state):
            if topic == "weights":
                yield Gap("update", detail, rounding=tolerance is not None)


def _step_gaps(tensors: dict[str, TensorPair], tolerance: float | None) -> Iterator[Gap]:
    """Adam gives a full step to a gradient that is only rounding, so most of a tensor must disagree to count."""
    ours, theirs = _joined(tensors, _step)
    if not absolute_gaps(ours, theirs).any():
        return
    odd = []
    for name, (one, other) in _with_real_gradients(tensors).items():
        size = np.maximum(abs(_step(one)), abs(_step(other)))
        allowed = 2 * np.maximum(one.ulp, other.ulp) + min(0.5, _ONE_TENSOR * (tolerance or 0)) * size
        if size.any() and np.mean((absolute_gaps(_step(one), _step(other)) > allowed)[size > 0]) > 0.5:
            odd.append(name)
    ratio = float(np.linalg.norm(theirs) / np.linalg.norm(ours)) if ours.any() else math.inf
    where = f", in {len(odd)} of {len(tensors)} tensors ({some(odd, 2)})" * bool(odd)
    detail = f"the weights move differently{where}; the second step is {ratio:.6g} times the first"
    yield Gap("update", detail, rounding=tolerance is not None and not odd)


def _odd_tensors(tensors: dict[str, TensorPair], view: Callable[[ProbedTensor], Floats], tolerance: float) -> list[str]:
    real = _with_real_gradients(tensors)
    return [
        name for name, (a, b) in real.items() if relative_gap(view(a), view(b)) > _ONE_TENSOR * max(tolerance, SLOPE)
    ]


def _with_real_gradients(tensors: dict[str, TensorPair]) -> dict[str, TensorPair]:
    """Some gradients, such as a key bias's, are 0 but for rounding."""
    sizes = {name: max(float(np.abs(side.gradient).mean()) for side in pair) for name, pair in tensors.items()}
    floor = 0.01 * float(np.median(list(sizes.values())))
    return {name: pair for name, pair in tensors.items() if not sizes[name] < floor}


def _step(tensor: ProbedTensor) -> Floats:
    return tensor.after.weight - tensor.before.weight


def _joined(tensors: dict[str, TensorPair], view: Callable[[ProbedTensor], Floats]) -> tuple[Floats, Floats]:
    ours, theirs = (np.concatenate([np.zeros(0), *(view(pair[side]) for pair in tensors.values())]) for side in (0, 1))
    return ours, theirs
