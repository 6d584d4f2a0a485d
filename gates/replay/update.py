"""update-replay: weights and moments follow from the gradient by the declared clipping, schedule and AdamW step."""

import math

import numpy as np

from rlqual.evidence.records import Update
from rlqual.evidence.views import Step
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.phrases import some
from rlqual.gates.probes import ProbedTensor, probed_tensors
from rlqual.gates.replay.adam_step import WEIGHT_ULPS, Stepped, explain_moments, explain_weights, weight_errors
from rlqual.gates.rounding import rounding_of
from rlqual.reference.adamw import AdamSettings, clip_factor, scheduled_rate
from rlqual.reference.tolerances import epsilon

NORM = 2e-3  # relative; a float32 norm over millions of values
SWALLOWED = 0.5

_UNTOUCHED = "Let nothing but the optimizer's one step an update change the weights and its state."


def update_replay(case: Case) -> None:
    for timeline in case.arm.timelines:
        earlier: dict[int, tuple[Update, list[ProbedTensor]]] = {}
        for step in timeline.steps:
            for worker, update in zip(step.workers, step.shares, strict=True):
                case.cover("steps", recorded=1)
                if step.index not in worker.probes or update.state is None:
                    case.could_not_look(f"the probes or the state of update {step.index} were not recorded")
                    earlier.pop(worker.rank, None)
                    continue
                tensors = list(probed_tensors(update, worker.probes[step.index]))
                if worker.rank in earlier:
                    with case.check("continuity"):
                        _check_continuity(step, *earlier[worker.rank], update, tensors)
                with case.check("step"):
                    _check_step(case, step, update, tensors)
                    case.cover("steps", compared=1)
                earlier[worker.rank] = update, tensors
    if not case.measured.get("probes") and not case.blind_spots:
        raise Unmeasured("no optimizer step on a gradient was recorded")
    if not case.measured.get("clipped_updates"):
        case.did_not_arise("clipping: no gradient exceeded a limit")
    if len({scheduled_rate(case.declared, step.index) for step in case.continuous.steps}) == 1:
        case.did_not_arise("a changing learning rate")


def _check_step(case: Case, step: Step, update: Update, tensors: list[ProbedTensor]) -> None:
    norm = update.gradient_norm or 0.0
    if not math.isfinite(norm):
        raise Unmeasured(f"the gradient of update {step.index} is not finite")
    with case.check("tensors"):
        _check_held(step, update, tensors)
    if update.optimizer_steps != 1 and (norm or update.optimizer_steps):
        raise Failed(step, f"the optimizer stepped {update.optimizer_steps} times in one update", _UNTOUCHED)
    if not update.optimizer_steps:
        case.did_not_arise("an update with a zero gradient, which the trainer skips")
        return
    with case.check("clipping"):
        _check_clipping(case, step, tensors, norm)
    stepped = [_with_settings(case, step, update, t) for t in tensors if t.record.optimized and _has_gradient(t)]
    if not stepped:
        return
    with case.check("moments"):
        if wrong := next((one for one in stepped if not one.moments_hold()), None):
            raise Failed(step, *explain_moments(wrong))
    errors = weight_errors(stepped)
    case.count("probes", sum(len(one.tensor.index) for one in stepped))
    case.within("largest_error_ulps", errors.worst, "ulps_allowed", WEIGHT_ULPS)
    if errors.signed_mean is not None:
        case.within("signed_mean_ulps", abs(errors.signed_mean), "signed_mean_allowed", errors.mean_allowed)
    with case.check("weights"):
        if not errors.hold:
            raise Failed(step, *explain_weights(stepped, errors))
    with case.check("rounding"):
        _check_not_swallowed(case, step, [one.tensor for one in stepped])


def _has_gradient(tensor: ProbedTensor) -> bool:
    record = tensor.record
    if record.gradient_norm is None and (tensor.gradient.any() or record.step_after != record.step_before):
        raise Unmeasured(f"the norm of the gradient of {record.name} was not recorded")
    return record.gradient_norm is not None


def _check_held(step: Step, update: Update, tensors: list[ProbedTensor]) -> None:
    if left_out := [tensor.name for tensor in update.tensors if tensor.gradient_norm and not tensor.optimized]:
        cause = f"{len(left_out)} trainable tensors get a gradient, but are not in the optimizer ({some(left_out, 2)})"
        raise Failed(step, cause, "Build the optimizer last, from all trainable parameters.")
    for tensor in tensors:
        if not tensor.record.optimized and (tensor.after.weight != tensor.before.weight).any():
            raise Failed(step, f"{tensor.record.name} changed, though the optimizer does not hold it", _UNTOUCHED)


def _with_settings(case: Case, step: Step, update: Update, tensor: ProbedTensor) -> Stepped:
    """Where a setting is not declared, the step is held to the live one."""
    declared, record = case.declared.optimizer, tensor.record
    name = declared.name or update.optimizer
    if name not in ("adamw", "adam"):
        raise Unmeasured(f"there is no reference for the optimizer `{name}`")
    if not record.moments_read:
        raise Unmeasured(f"the optimizer keeps the moments of {record.name} in a form that is not recorded")
    if record.lr is None or record.betas is None or record.eps is None or record.weight_decay is None:
        raise Unmeasured(f"the live optimizer (`{update.optimizer}`) does not have AdamW's settings")
    if record.step_after is None:
        raise Unmeasured(f"the optimizer keeps no step count for {record.name}")
    with case.check("schedule"):
        if not any(name.startswith("schedule") for name in case.mismatches):
            _check_rate(case, step, record.name, record.lr)
    decay = 0.0 if record.name in declared.undecayed else declared.weight_decay
    settings = AdamSettings(
        lr=record.lr,
        betas=declared.betas or record.betas,
        eps=declared.eps or record.eps,
        weight_decay=record.weight_decay if decay is None else decay,
        step=(record.step_before or 0) + 1,
        decoupled=name == "adamw",
    )
    return Stepped(tensor, settings)


def _check_rate(case: Case, step: Step, tensor: str, used: float) -> None:
    declared, rate = case.declared.optimizer, scheduled_rate(case.declared, step.index)
    scale = declared.lr_scale.get(tensor, 1.0)
    peak = math.inf if declared.lr is None else declared.lr * scale * (1 + 1e-6)
    if rate is None and (used <= peak or declared.rates is not None):
        needs = "optimizer.lr" if declared.lr is None else "optimizer.schedule"
        raise Unmeasured("the schedule is not known, so each step was replayed at the rate that it used", needs)
    due = peak if rate is None else rate * scale
    if math.isclose(used, due, rel_tol=1e-6, abs_tol=1e-9 * (declared.lr or 0)):
        return
    cause = f"the learning rate used at step {step.index} is {used:.6g}, and the declared schedule gives "
    cause += f"at most {due:.5g}" if rate is None else f"{due:.6g}"
    rates = [t.lr or 0.0 for one in case.continuous.steps for t in one.shares[0].tensors if t.name == tensor]
    keys = []
    if len(in_use := {t.lr for t in step.shares[0].tensors if t.lr is not None}) > 1:
        cause += f" (for {tensor}; others have {some(f'{other:g}' for other in sorted(in_use - {used}))})"
        keys += (
            ["optimizer.lr_scale"] if any(rate is None or math.isclose(lr, due, rel_tol=1e-6) for lr in in_use) else []
        )
    if max(rates, default=0) <= peak:
        keys += ["optimizer.schedule"] if len(set(rates)) > 1 else []
        keys += ["optimizer.warmup_updates"] if rates[1:] and rates[0] < rates[1] else []
    advice = "Count the schedule in optimizer steps, and advance it once after each."
    raise case.unless_left_out(Failed(step, cause, advice, "schedule"), *keys)


def _check_clipping(case: Case, step: Step, tensors: list[ProbedTensor], norm: float) -> None:
    tensors = [tensor for tensor in tensors if tensor.record.optimized]
    if not any(tensor.gradient.any() or tensor.clipped.any() for tensor in tensors):
        return
    gradient, clipped = (np.concatenate([getattr(t, name) for t in tensors]) for name in ("gradient", "clipped"))
    limit, rounding = case.declared.optimizer.clip_norm, 4 * max(epsilon(tensor.record.dtype) for tensor in tensors)
    expected, factor = clip_factor(norm, limit), float(clipped @ gradient / (gradient @ gradient))
    if not (abs(clipped - factor * gradient) <= rounding * abs(factor * gradient) + 2.0**-120).all():
        cause = (
            "the gradient that the optimizer reads is not a multiple of the one computed, as after clipping "
            "by value or by tensor"
        )
    elif not expected or not abs(factor / expected - 1) <= NORM + rounding:
        found = f"is scaled by {factor:.4g}, to a norm of {factor * norm:.4g}"
        found = "is not clipped" if abs(factor - 1) <= rounding else found
        cause = f"the gradient of norm {norm:.4g} {found}; the declared limit is {limit}"
    else:
        case.count("clipped_updates", expected < 1)
        return
    mismatch = Failed(step, cause, "Clip once, by the global norm, after accumulation and reduction.")
    only_shrunk = (abs(clipped) <= abs(gradient)).all() and (clipped * gradient >= 0).all()
    raise case.unless_left_out(mismatch, "optimizer.clip_norm") if only_shrunk else mismatch


def _check_continuity(
    step: Step, last: Update, earlier: list[ProbedTensor], update: Update, now: list[ProbedTensor]
) -> None:
    by_name = {tensor.record.name: tensor for tensor in earlier}
    for tensor in now:
        before = by_name.get(tensor.record.name)
        if before is None:
            continue
        _, here, there = np.intersect1d(tensor.index, before.index, return_indices=True)
        for what, held, left in zip(("weights", "moments", "moments"), tensor.before, before.after, strict=True):
            if not np.array_equal(held[here], left[there], equal_nan=True):
                raise Failed(step, f"the {what} of {tensor.record.name} changed since the last step", _UNTOUCHED)
        if (tensor.record.step_before or 0) != (before.record.step_after or 0):
            counts = f"from {before.record.step_after} to {tensor.record.step_before}"
            raise Failed(
                step, f"Adam's step count for {tensor.record.name} went {counts} between two steps", _UNTOUCHED
            )
    if last.state and update.state:
        held_still = last.state.weights.keys() - {tensor.name for tensor in update.tensors}
        if moved := [name for name in sorted(held_still) if update.state.weights.get(name) != last.state.weights[name]]:
            raise Failed(step, f"frozen tensors changed ({some(moved, 2)})", _UNTOUCHED)


def _check_not_swallowed(case: Case, step: Step, tensors: list[ProbedTensor]) -> None:
    if (rounding := rounding_of(tensors, case.declared.optimizer.lr)) is None:
        return
    case.largest("unchanged_share", rounding.unchanged)
    case.measured.setdefault("share_moved_at_peak_rate", rounding.would_move)
    if rounding.unchanged > SWALLOWED and rounding.would_move < 1 - SWALLOWED:
        raise Failed(step, rounding.cause, rounding.advice, "rounding")
