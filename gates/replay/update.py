"""update-replay: weights and moments follow from the gradient by the declared clipping, schedule and AdamW step."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from rlqual.evidence.records import Update
from rlqual.evidence.views import Step
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.probed import ProbedTensor, probed_tensors
from rlqual.gates.replay.stepped import (
    SIGNED_MEAN_ULPS,
    WEIGHT_ULPS,
    Stepped,
    explain_moments,
    explain_weights,
    weight_errors,
    weights_hold,
)
from rlqual.gates.wording import some
from rlqual.reference.adamw import AdamSettings, adam_weight, clip_factor, scheduled_rate
from rlqual.reference.tolerances import epsilon

NORM = 2e-3  # relative; a float32 norm over millions of values
SWALLOWED = 0.5

_UNTOUCHED = "Let nothing but the optimizer's one step an update change the weights and its state."


def update_replay(case: Case) -> None:
    for timeline in case.arm.timelines:
        earlier: dict[int, tuple[Update, list[ProbedTensor]]] = {}
        for step in timeline.steps:
            for worker, update in zip(step.workers, step.shares, strict=True):
                if step.index not in worker.probes or not update.tensors:
                    continue
                tensors = list(probed_tensors(update, worker.probes[step.index]))
                if worker.rank in earlier:
                    _check_continuity(step, *earlier[worker.rank], update, tensors)
                _check_step(case, step, update, tensors)
                earlier[worker.rank] = update, tensors
    if not case.measured.get("probes"):
        raise Unmeasured("no optimizer step on a gradient was recorded")
    case.measured.update(ulps_allowed=WEIGHT_ULPS, signed_mean_allowed=SIGNED_MEAN_ULPS)
    if not case.measured.get("clipped_updates"):
        case.did_not_arise("clipping: no gradient exceeded a limit")
    if len({scheduled_rate(case.declared, step.index) for step in case.continuous.steps}) == 1:
        case.did_not_arise("a changing learning rate")


def _check_step(case: Case, step: Step, update: Update, tensors: list[ProbedTensor]) -> None:
    norm = math.hypot(*(tensor.gradient_norm or 0.0 for tensor in update.tensors))
    if not math.isfinite(norm):
        raise Unmeasured(f"the gradient of update {step.index} is not finite")
    if left_out := [tensor.name for tensor in update.tensors if tensor.gradient_norm and not tensor.optimized]:
        cause = f"{len(left_out)} trainable tensors get a gradient, but are not in the optimizer ({some(left_out, 2)})"
        raise Failed(step, cause, "Build the optimizer last, from all trainable parameters.")
    if update.optimizer_steps != 1 and (norm or update.optimizer_steps):
        raise Failed(step, f"the optimizer stepped {update.optimizer_steps} times in one update", _UNTOUCHED)
    if not update.optimizer_steps:
        case.did_not_arise("an update with a zero gradient, which the trainer skips")
        return
    _check_clipping(case, step, tensors, norm)
    stepped = list(_with_settings(case, step, update, tensors))
    if not stepped:
        return
    for one in stepped:
        if not one.moments_hold():
            raise Failed(step, *explain_moments(one))
    worst, signed_mean = weight_errors(stepped)
    case.count("probes", sum(len(one.tensor.index) for one in stepped))
    case.largest("largest_error_ulps", worst)
    case.largest("signed_mean_ulps", abs(signed_mean))
    if not weights_hold(stepped):
        raise Failed(step, *explain_weights(stepped, worst, signed_mean))
    _check_not_swallowed(case, step, stepped)


def _with_settings(case: Case, step: Step, update: Update, tensors: list[ProbedTensor]) -> Iterator[Stepped]:
    declared, rate = case.declared.optimizer, scheduled_rate(case.declared, step.index)
    name, undecayed = declared.name or update.optimizer, set(declared.undecayed)
    if name not in ("adamw", "adam"):
        raise Unmeasured(f"there is no reference for the optimizer `{name}`")
    if rate is None:
        case.did_not_arise("the schedule: no rate is declared, so the live one is used")
    for tensor in tensors:
        record = tensor.record
        if record.gradient_norm is None or not record.optimized:
            if (tensor.after.weight != tensor.before.weight).any() and not record.optimized:
                raise Failed(step, f"{record.name} changed, though the optimizer does not hold it", _UNTOUCHED)
            continue
        lr = record.lr if rate is None else rate * declared.lr_scale.get(record.name, 1.0)
        betas, eps = declared.betas or record.betas, declared.eps or record.eps
        decay = (
            0.0
            if record.name in undecayed
            else record.weight_decay
            if declared.weight_decay is None
            else declared.weight_decay
        )
        if lr is None or record.lr is None or betas is None or eps is None or decay is None:
            raise Unmeasured(f"the live optimizer (`{update.optimizer}`) does not have AdamW's settings")
        if not math.isclose(record.lr, lr, rel_tol=1e-6, abs_tol=1e-9 * (declared.lr or 0)):
            raise Failed(
                step,
                f"the learning rate used at step {step.index} is {record.lr:.6g}, and the declared schedule "
                f"gives {lr:.6g}",
                "Count the schedule in optimizer steps, and advance it once after each.",
                "schedule",
            )
        count = (record.step_before or 0) + 1 if record.step_after is not None else step.index
        yield Stepped(tensor, AdamSettings(lr, betas, eps, decay, count, decoupled=name == "adamw"))


def _check_clipping(case: Case, step: Step, tensors: list[ProbedTensor], norm: float) -> None:
    tensors = [tensor for tensor in tensors if tensor.record.optimized]
    if not any(tensor.gradient.any() or tensor.clipped.any() for tensor in tensors):
        return
    gradient, clipped = (np.concatenate([getattr(t, name) for t in tensors]) for name in ("gradient", "clipped"))
    limit, rounding = case.declared.optimizer.clip_norm, 4 * max(epsilon(tensor.record.dtype) for tensor in tensors)
    expected, factor = clip_factor(norm, limit), float(clipped @ gradient / (gradient @ gradient))
    advice = "Clip once, by the global norm, after accumulation and reduction."
    if not (abs(clipped - factor * gradient) <= rounding * abs(factor * gradient) + 2.0**-120).all():
        cause = (
            "the gradient that the optimizer reads is not a multiple of the one computed, as after clipping "
            "by value or by tensor"
        )
        raise Failed(step, cause, advice)
    if not abs(factor / expected - 1) <= NORM + rounding:
        found = (
            "is not clipped"
            if abs(factor - 1) <= rounding
            else f"is scaled by {factor:.4g}, to a norm of {factor * norm:.4g}"
        )
        raise Failed(step, f"the gradient of norm {norm:.4g} {found}; the declared limit is {limit}", advice)
    case.count("clipped_updates", expected < 1)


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


def _check_not_swallowed(case: Case, step: Step, stepped: list[Stepped]) -> None:
    """A warm-up may start below rounding, so the rate that counts is the declared peak."""
    unchanged, too_small = [], []
    for one in stepped:
        tensor, settings = one.tensor, dataclasses.replace(one.settings, lr=1.0, weight_decay=0.0)
        direction = abs(adam_weight(np.zeros(len(tensor.index)), tensor.after.first, tensor.after.second, settings))
        meant = (direction > 0.01) & (one.settings.lr > 0)
        peak = max(one.settings.lr, case.declared.optimizer.lr or 0.0)
        unchanged += (tensor.after.weight == tensor.before.weight)[meant].tolist()
        too_small += (peak * direction < tensor.ulp / 2)[meant].tolist()
    if not unchanged:
        return
    case.largest("unchanged_share", float(np.mean(unchanged)))
    if np.mean(unchanged) > SWALLOWED and np.mean(too_small) > SWALLOWED:
        dtype = max((one.tensor.record.dtype for one in stepped), key=epsilon)
        raise Failed(
            step,
            f"the update is lost to {dtype} rounding: Adam's moments change, but {np.mean(unchanged):.0%} of "
            "the weights are unchanged",
            "Raise the learning rate." if dtype == "float32" else "Let the optimizer step float32 master weights.",
            "rounding",
        )
