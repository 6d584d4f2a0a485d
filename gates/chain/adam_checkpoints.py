"""The part of adam-state-change that reads saved checkpoints: between two of them, more happened than decay."""

from itertools import pairwise

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.checkpoints import CheckpointSummary, TensorSummary
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.chain.adam import KEEP_STATE, MOVED_SHARE
from rlqual.gates.needs import PROBES
from rlqual.gates.phrases import some
from rlqual.reference.tolerances import epsilon

_DECAY_ROUNDING = 64  # epsilons, gathered over the steps between two checkpoints


def checkpoints_change(case: Case) -> None:
    """The recorded steps show more than checkpoints do, so a run need not have saved any."""
    phases = [phase for phase in case.arm.phases if phase.checkpoints]
    if not phases:
        return
    case.measured["checkpoints"] = [checkpoint.name for phase in phases for checkpoint in phase.checkpoints]
    for phase in phases:
        for checkpoint in phase.checkpoints:
            _require_sound(phase.name, checkpoint)
    with_adam = {phase.name: [c for c in phase.checkpoints if c.of_role("second")] for phase in phases}
    for name, own in with_adam.items():
        stepped = own and (not own[-1].steps or any(own[-1].steps.values()))
        if stepped and not any(tensor.nonzero for tensor in own[-1].of_role("first", "second").values()):
            cause = "Adam's moments are all zero, so no gradient has reached the optimizer"
            raise Failed(_place(name, own[-1]), cause, "Check that nothing clears the gradient before the step.")
    name = max(with_adam, key=lambda name: min(len(with_adam[name]), 2))  # the first phase that has two
    if len(with_adam[name]) == 1:
        raise Unmeasured("one checkpoint holds Adam's state, and a change needs two; save after two updates")
    if with_adam[name]:
        _require_change(case, name, with_adam[name])
        if not PROBES.met(case):
            case.held_in_part()


def _require_sound(phase: str, checkpoint: CheckpointSummary) -> None:
    tensors = checkpoint.of_role("weight", "master", "first", "second")
    if bad := [name for name, tensor in tensors.items() if not tensor.finite]:
        cause = f"{len(bad)} tensors hold non-finite values ({some(bad, 2)})"
        raise Failed(_place(phase, checkpoint), cause, "Find the first update with a non-finite gradient.")
    if checkpoint.of_role("momentum") and not checkpoint.of_role("first", "second"):
        cause = "the optimizer keeps momentum alone, so it is not of the Adam family"
        raise Failed(_place(phase, checkpoint), cause, "Use AdamW, as the real job will.")


def _require_change(case: Case, phase: str, checkpoints: list[CheckpointSummary]) -> None:
    pairs, last = list(pairwise(checkpoints)), _place(phase, checkpoints[-1])
    for before, after in pairs:
        earlier, later = (max(c.steps.values(), default=None) for c in (before, after))
        if earlier is not None and later is not None and later <= earlier:
            cause = f"Adam's step count goes from {earlier:g} in {before.name} to {later:g}"
            raise Failed(_place(phase, after), cause, KEEP_STATE)
    if not checkpoints[-1].steps:
        case.could_not_look("the checkpoints' tensors hold no step counts")

    moments = [_moved_share(before, after, "second") for before, after in pairs]
    if all(share is None for share in moments):
        raise Unmeasured("the checkpoints share no moment of the same name and size")
    case.measured.update(moments_moved_share=max(share or 0 for share in moments), share_required=MOVED_SHARE)
    taught = [pair for pair, share in zip(pairs, moments, strict=True) if (share or 0) >= MOVED_SHARE]
    since = f"since {checkpoints[0].name}"
    if not taught:
        cause = f"Adam's moments have not changed {since}, or only as a zero gradient would leave them"
        raise Failed(last, cause, "Check that the optimizer steps, and that nothing clears the gradient before.")

    role = "master" if checkpoints[-1].of_role("master") else "weight"
    weights = [share for pair in taught if (share := _moved_share(*pair, role)) is not None]
    if not weights:
        raise Unmeasured("Adam's moments changed, but the checkpoints hold no weights beside them")
    case.measured["weights_moved_share"] = max(weights)
    if max(weights) >= MOVED_SHARE:
        return
    if not any(tensor.dtype in ("float32", "float64") for tensor in checkpoints[-1].of_role(role).values()):
        raise Unmeasured(
            "Adam's moments changed, but the weights are saved in 16 bits, which can hide a small step; save the "
            "float32 weights too, or checkpoints further apart"
        )
    cause = f"Adam's moments changed {since}, but the weights did not, beyond decay"
    raise Failed(last, cause, "Check that the learning rate is above 0, and that the optimizer holds these weights.")


def _moved_share(before: CheckpointSummary, after: CheckpointSummary, role: str) -> float | None:
    """Of the probes in the tensor where it is largest: an adapter's few tensors may be all that is trained."""
    shares = [
        float(_beyond_decay(old, new).mean())
        for name, new in after.of_role(role).items()
        if (old := before.tensors.get(name)) and len(old.probes) == len(new.probes) > 0
    ]
    return max(shares, default=None)


def _beyond_decay(before: TensorSummary, after: TensorSummary) -> Floats:
    """Decay shrinks all of a tensor by one factor, whatever the betas, the rate and the number of steps."""
    old, new = before.probes, after.probes
    held = old != 0
    factor = max(0.0, float(np.median(new[held] / old[held]))) if held.any() else 1.0
    uneven = abs(new - factor * old) > _DECAY_ROUNDING * epsilon(after.dtype) * abs(old) + 2.0**-126
    return np.asarray((abs(new) > abs(old)) | uneven, dtype=float)


def _place(phase: str, checkpoint: CheckpointSummary) -> Place:
    return Place(phase, checkpoint.after_update, f"checkpoint {checkpoint.name}")
