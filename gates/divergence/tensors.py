"""The stages that are seen tensor by tensor: the initial weights, the gradient before clipping, and the update."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rlqual.evidence import Floats, Start, Step, TensorStep, Update, joined
from rlqual.gates.divergence.difference import Difference, Excuse, absolute_gaps, relative_gap, rounding_if, value_key
from rlqual.gates.divergence.state import BEYOND_KERNELS, are_comparable, changed, state_differences
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.phrases import some
from rlqual.gates.probes import ProbedTensor, probed_tensors
from rlqual.reference.adamw import AdamState
from rlqual.reference.tolerances import SLOPE

TensorPair = tuple[ProbedTensor, ProbedTensor]

_ONE_TENSOR = 20  # times the tolerance: a tensor alone is noisier than the whole
_SETTINGS = {"lr": "learning rate", "weight_decay": "weight decay", "betas": "betas", "eps": "epsilon"}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")


def shared_tensors(one: Step, other: Step) -> dict[str, TensorPair]:
    """At the coordinates that the first workers both probed."""
    ours, theirs = _probed(one), _probed(other)
    pairs = {}
    for name, tensor in ours.items():
        if name in theirs and tensor.record.size == theirs[name].record.size:
            _, here, there = np.intersect1d(tensor.index, theirs[name].index, return_indices=True)
            if len(here):
                pairs[name] = _at(tensor, here), _at(theirs[name], there)
    return pairs


def weight_differences(one: Start, other: Start) -> Iterator[Difference]:
    """By digest and not by name, which a wrapper changes."""
    pairs = (one.state.weights, other.state.weights), (one.fingerprints, other.fingerprints)
    ours, theirs = next((pair for pair in pairs if are_comparable(*pair)), ({}, {}))
    shared = set(ours.values()) & set(theirs.values())
    if odd := {name for side in (ours, theirs) for name, digest in side.items() if digest not in shared}:
        detail = f"{len(odd)} of {len(ours | theirs)} initial tensors differ ({some(sorted(odd), 2)})"
        yield Difference("weights", "weights", detail)
    elif ours.keys() == theirs.keys() and ours != theirs:
        yield Difference("weights", "weights", "the same initial tensors lie under other names")


def gradient_differences(
    one: Step, other: Step, tensors: dict[str, TensorPair], tolerance: float, same_samples: bool, partial: bool
) -> Iterator[Difference]:
    norms, other_norms = _norms(one.shares[0]), _norms(other.shares[0])
    alone = [name for name, norm in (norms | other_norms).items() if norm and (name in norms) != (name in other_norms)]
    if alone and not partial:
        detail = f"{len(alone)} tensors have a gradient on one side only ({some(alone, 2)})"
        yield Difference("gradient", "gradient", detail)
    shared = [name for name in norms if name in other_norms]
    sizes, other_sizes = (np.array([side[name] for name in shared]) for side in (norms, other_norms))
    norm_gaps = absolute_gaps(sizes, other_sizes)
    if gap := max(relative_gap(sizes, other_sizes), relative_gap(*_joined(tensors, lambda tensor: tensor.gradient))):
        detail = f"the gradient differs by a relative {gap:.2g}"
        if tolerance:
            detail += f" (rounding: {tolerance:.2g})"
        if norm_gaps.any():
            name = shared[np.argmax(norm_gaps)]
            detail += f", and its norm is {other_norms[name]:.9g} for {norms[name]:.9g} ({name})"
        if gap > tolerance and same_samples and (abs(other_sizes - sizes) > BEYOND_KERNELS * sizes).any():
            yield Difference("gradient", "gradient", f"{detail} on the same samples", Excuse.NONE)
        else:
            yield Difference("gradient", "gradient", detail, rounding_if(gap <= tolerance))
        allowed = _ONE_TENSOR * max(tolerance, SLOPE)
        if odd := [name for name, (a, b) in _real(tensors).items() if relative_gap(a.gradient, b.gradient) > allowed]:
            detail = f"the gradient agrees as a whole, but not in {len(odd)} tensors ({some(odd, 2)})"
            yield Difference("gradient", "gradient", detail)
    for worker, twin in zip(one.workers, other.workers, strict=False):
        ours, theirs = ({t.name: repr(t.gradient_norm) for t in w.updates[one.index].tensors} for w in (worker, twin))
        probes = {value_key(w.probes[one.index].gradient) for w in (worker, twin) if one.index in w.probes}
        if ours != theirs or len(probes) > 1:
            detail = f"the gradient differs ({some(changed(ours, theirs), 1) or 'at its probes'})"
            yield Difference("gradient", "gradient", detail, Excuse.LAYOUT)


def slope_differences(one: TrainedBatch, other: TrainedBatch) -> Iterator[Difference]:
    """On bit-equal log-probabilities the loss's slopes show what a 16-bit gradient's rounding would hide."""
    ours, theirs = one.recorded_slopes, other.recorded_slopes
    if ours is None or theirs is None or max(one.loss_epsilon, other.loss_epsilon) > SLOPE:
        return
    masks, other_masks = ([segment.trained.tobytes() for segment in batch.step.segments] for batch in (one, other))
    if masks == other_masks and ours.any() and theirs.any():
        gap = relative_gap(*(side.sum(axis=0) / np.linalg.norm(side.sum(axis=0)) for side in (ours, theirs)))
        if gap > SLOPE:
            detail = f"the losses weigh the same tokens differently (a relative gap of {gap:.2g})"
            yield Difference("gradient", "gradient", detail)


def update_differences(
    one: Step, other: Step, tensors: dict[str, TensorPair], tolerance: float
) -> Iterator[Difference]:
    """With no tolerance, all that the step wrote must be equal bit for bit."""
    shares = list(zip(one.shares, other.shares, strict=False))
    for share, twin in shares:
        yield from _setting_differences(share, twin)
    views: dict[str, Callable[[ProbedTensor], Floats]] = {
        "the clipped gradients": lambda tensor: tensor.clipped,
        "Adam's first moments": lambda tensor: tensor.after.first,
        "Adam's second moments": lambda tensor: np.sqrt(abs(tensor.after.second)),
    }
    for what, view in views.items():
        if gap := relative_gap(*_joined(tensors, view)):
            detail = f"{what} have a relative gap of {gap:.2g}"
            yield Difference("update", "optimizer", detail, rounding_if(gap <= 2 * tolerance))
    yield from _step_differences(tensors, tolerance)
    for rank, (share, twin) in enumerate(shares):
        if share.state and twin.state:
            comparable = rank == 0 and share.state.weights.keys() == twin.state.weights.keys()
            comparable &= are_comparable(share.state.weights, twin.state.weights)
            for found in state_differences(share.state, twin.state):
                if found.topic == "weights" and comparable:
                    yield replace(found, stage="update", excuse=rounding_if(tolerance > 0))
                else:
                    yield found


def _setting_differences(one: Update, other: Update) -> Iterator[Difference]:
    if one.optimizer and other.optimizer and one.optimizer != other.optimizer:
        detail = f"the optimizer is {other.optimizer} in place of {one.optimizer}"
        yield Difference("update", "optimizer", detail, Excuse.NONE)
    ours, theirs = _records(one), _records(other)
    for key, meaning in _SETTINGS.items():
        values = {(getattr(ours[name], key), getattr(theirs[name], key)): name for name in ours if name in theirs}
        for (value, own), name in values.items():
            if None not in (value, own) and value != own:
                excuse = Excuse.LAYOUT if np.allclose(value, own, rtol=1e-6, atol=0) else Excuse.NONE
                detail = f"the {meaning} is {own} in place of {value} ({name})"
                yield Difference("update", "schedule" if key == "lr" else "optimizer", detail, excuse)


def _step_differences(tensors: dict[str, TensorPair], tolerance: float) -> Iterator[Difference]:
    """Adam gives a full step to a gradient that is only rounding, so most of a tensor must disagree to count."""
    ours, theirs = _joined(tensors, _step)
    if not absolute_gaps(ours, theirs).any():
        return
    odd = []
    for name, (one, other) in _real(tensors).items():
        size = np.maximum(abs(_step(one)), abs(_step(other)))
        allowed = 2 * np.maximum(one.ulp, other.ulp) + min(0.5, _ONE_TENSOR * tolerance) * size
        if size.any() and np.mean((absolute_gaps(_step(one), _step(other)) > allowed)[size > 0]) > 0.5:
            odd.append(name)
    ratio = float(np.linalg.norm(theirs) / np.linalg.norm(ours)) if ours.any() else math.inf
    where = f", in {len(odd)} of {len(tensors)} tensors ({some(odd, 2)})" if odd else ""
    detail = f"the weights move differently{where}; the second step is {ratio:.6g} times the first"
    yield Difference("update", "weights", detail, rounding_if(tolerance > 0 and not odd))


def _real(tensors: dict[str, TensorPair]) -> dict[str, TensorPair]:
    """Without those whose gradient, such as a key bias's, is 0 but for rounding."""
    sizes = {name: max(float(np.abs(side.gradient).mean()) for side in pair) for name, pair in tensors.items()}
    floor = 0.01 * float(np.median(list(sizes.values()) or 0))
    return {name: pair for name, pair in tensors.items() if not sizes[name] < floor}


def _step(tensor: ProbedTensor) -> Floats:
    return tensor.after.weight - tensor.before.weight


def _joined(tensors: dict[str, TensorPair], view: Callable[[ProbedTensor], Floats]) -> tuple[Floats, Floats]:
    return joined(view(one) for one, _ in tensors.values()), joined(view(other) for _, other in tensors.values())


def _records(update: Update) -> dict[str, TensorStep]:
    return {_WRAPPERS.sub("", tensor.name): tensor for tensor in update.tensors}


def _norms(update: Update) -> dict[str, float]:
    return {name: t.gradient_norm for name, t in _records(update).items() if t.gradient_norm is not None}


def _probed(step: Step) -> dict[str, ProbedTensor]:
    probes = step.workers[0].probes.get(step.index)
    return {_WRAPPERS.sub("", t.record.name): t for t in probed_tensors(step.shares[0], probes)} if probes else {}


def _at(tensor: ProbedTensor, at: np.ndarray) -> ProbedTensor:
    before, after = (AdamState(s.weight[at], s.first[at], s.second[at]) for s in (tensor.before, tensor.after))
    gradients = tensor.gradient[at], tensor.clipped[at]
    return ProbedTensor(tensor.record, tensor.index[at], *gradients, before, after, tensor.spacing[:, at])
