"""adam-state-change: the reward's gradient reaches Adam's moments, and through them the weights.

Recorded steps show that. Saved checkpoints show that, between two of them, more happened than decay.
"""

import math
from itertools import pairwise

import numpy as np

from rlqual.evidence import Floats, Step
from rlqual.evidence.checkpoints import CheckpointSummary, TensorSummary
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.chain.signal import has_signal, lacks_advantages, reward_term_pulls
from rlqual.gates.needs import PROBES, needs
from rlqual.gates.phrases import some
from rlqual.gates.probes import ProbedTensor, probed_tensors, rounding_of
from rlqual.reference.adamw import AdamSettings, adam_step
from rlqual.reference.tolerances import epsilon, unit_in_last_place

ROUNDING_ULPS = 2
MOVED_SHARE = 0.001  # of the probes
SMALLEST_WEIGHT = 1e-6  # that counts towards the usual size
_KEEP_STATE = "Build the optimizer once, and keep its state between updates."
_DECAY_ROUNDING = 64  # epsilons, gathered over the steps between two checkpoints


@needs(PROBES)
def steps_change_the_state(case: Case) -> None:
    timeline = case.continuous
    steps = [step for step in timeline.steps if step.index in step.workers[0].probes]
    case.cover("updates", recorded=len(timeline.steps), compared=len(steps))
    if len(steps) < len(timeline.steps):
        case.could_not_look("the probes of an update were not recorded")
    for step in steps:
        name = case.measured["optimizer"] = step.shares[0].optimizer
        if name is None:
            raise Unmeasured("the optimizer's kind was not recorded")
        if "adam" not in name:
            cause = f"the optimizer is {name.upper()}, not of the Adam family, so there is no Adam state to qualify"
            raise Failed(step, cause, "Use AdamW (optimizer.name: adamw), as the real job will.")
        if not all(np.isfinite(tensor.after).all() for tensor in _tensors(step)):
            cause = "the step leaves non-finite weights or moments"
            raise Failed(step, cause, "Lower the rate, keep epsilon above 0, and keep the moments in float32.")
    _require_counting(case, steps)

    taught = [s for s in steps if s.gradient_norm and has_signal(case, s)]
    taught = [s for s in taught if reward_term_pulls(timeline, s, case.declared) is not False]
    if not taught:
        raise Unmeasured("no update is known to have a gradient from the reward", lacks_advantages(case))
    if not any(step.shares[0].optimizer_steps for step in taught):
        raise case.never_seen("the optimizer never stepped on a gradient from the reward", "Call optimizer.step().")
    if not any(tensor.record.betas for step in taught for tensor in _tensors(step)):
        cause = "the optimizer holds none of the model's tensors"
        raise case.never_seen(cause, "Build it from the model that is trained.")
    tensors = [tensor for step in taught for tensor in _tensors(step)]
    foreign = name not in ("adam", "adamw") and not any(t.after.second.any() for t in tensors)
    if foreign or not all(tensor.record.moments_read for tensor in tensors):
        raise Unmeasured(f"{name} keeps its moments in a form that is not recorded")

    moments = {step.index: _share(step, "moments") for step in taught}
    case.measured.update(
        moments_moved_share=max(moments.values()), share_required=MOVED_SHARE, beyond_ulps=ROUNDING_ULPS
    )
    taught = [step for step in taught if moments[step.index] >= MOVED_SHARE]
    if not taught:
        cause = "Adam's moments are what a zero gradient would leave"
        raise case.never_seen(cause, "Check that nothing clears the gradient between the backward pass and the step.")
    shares = [_share(step, "weights") for step in taught]
    if waiting := [step.index for step in taught if not _rate(step)]:  # their gradient acts later, as momentum
        shares += [_share(step, "weights beyond decay") for step in steps if step.index > waiting[0]]
    case.measured["weights_moved_share"] = max(shares)
    if max(shares) < MOVED_SHARE:
        raise _weights_stood_still(case, max(steps, key=_rate))


def _weights_stood_still(case: Case, fastest: Step) -> Failed | Unmeasured:
    rate = _rate(fastest)
    rates, peak = [_rate(step) for step in case.continuous.steps], case.declared.optimizer.lr
    if rates[1:] and rates[-2] < rates[-1] < (math.inf if peak is None else peak):  # a warm-up, declared or not
        return Unmeasured(
            f"the warm-up reached a rate of only {rate:g} in {len(rates)} updates, which moves no weight; run "
            "several times as many, or shorten the warm-up for the check"
        )
    if not rate:
        cause = "the learning rate is 0 in every update, so the gradient changes Adam's moments but no weight"
        return case.never_seen(cause, "Set optimizer.lr above 0.")
    rounding = rounding_of(_tensors(fastest), case.declared.optimizer.lr)
    if rounding and rounding.dtype != "float32" and rounding.would_move < 0.5:
        return case.never_seen(rounding.cause, rounding.advice, "rounding")
    cause = f"at a learning rate of {rate:g} the weights end within rounding of where a zero gradient would leave them"
    advice = "Raise optimizer.lr, and check that the optimizer steps the tensors that the model runs."
    return case.never_seen(cause, advice)


def _require_counting(case: Case, steps: list[Step]) -> None:
    counts: dict[str, int] = {}
    for step in (step for step in steps if not step.overflowed):
        for tensor in step.shares[0].tensors:
            if tensor.step_after is None or tensor.gradient_norm is None or not step.shares[0].optimizer_steps:
                continue
            last = max(counts.get(tensor.name, 0), tensor.step_before or 0)
            if tensor.step_after <= last:
                cause = f"Adam's step count for {tensor.name} goes from {last} to {tensor.step_after}"
                raise Failed(step, cause, _KEEP_STATE)
            counts[tensor.name] = tensor.step_after
    case.measured["adam_steps"] = max(counts.values(), default=0)
    if not counts and any(step.gradient_norm and step.shares[0].optimizer_steps for step in steps):
        case.could_not_look("the optimizer keeps no step count by tensor")


def _tensors(step: Step) -> list[ProbedTensor]:
    return list(probed_tensors(step.shares[0], step.workers[0].probes[step.index]))


def _rate(step: Step) -> float:
    return max((tensor.lr or 0.0 for tensor in step.shares[0].tensors), default=0.0)


def _share(step: Step, what: str) -> float:
    """Of the probes, those that changed, and lie beyond rounding from where a zero gradient would leave them."""
    tensors = _tensors(step)
    if not tensors:
        return 0.0
    # Any step moves a weight of 0 by many of its own ulps, so it counts as one of the model's smallest others.
    sizes = abs(np.concatenate([tensor.before.weight for tensor in tensors]))
    usual = np.median(sizes[sizes > SMALLEST_WEIGHT]) if (sizes > SMALLEST_WEIGHT).any() else SMALLEST_WEIGHT
    least = float(unit_in_last_place(np.array(usual * MOVED_SHARE), "float32"))
    return float(np.concatenate([_moved(t, what, step.shares[0].optimizer != "adam", least) for t in tensors]).mean())


def _moved(tensor: ProbedTensor, what: str, decoupled: bool, least_ulp: float) -> np.ndarray:
    record, before, after = tensor.record, tensor.before, tensor.after
    if record.betas is None or record.lr is None:
        return np.zeros(len(tensor.index), bool)
    decay = record.weight_decay or 0.0
    settings = AdamSettings(record.lr, record.betas, record.eps or 0.0, decay, record.step_after or 1, decoupled)
    idle = adam_step(before, np.zeros_like(before.weight), settings)
    if what == "moments":
        relative = 1e-4 + 4 * epsilon(record.dtype)
        first = abs(after.first - idle.first) > relative * abs(idle.first) + tensor.spacing[0]
        return np.asarray(first & (after.first != before.first) & (after.second > idle.second))
    resting = idle.weight if what == "weights" else before.weight * (1 - record.lr * decay)
    rounding = ROUNDING_ULPS * np.maximum(tensor.ulp, least_ulp) + 1e-4 * abs(resting - before.weight)
    return np.asarray((abs(after.weight - resting) > rounding) & (after.weight != before.weight))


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
            raise Failed(_place(phase, after), cause, _KEEP_STATE)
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
