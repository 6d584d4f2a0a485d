"""update-replay: weights and moments follow from the gradient by the declared clipping, schedule and AdamW step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlqual.evidence import Floats, Step, Update
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.phrases import some
from rlqual.gates.probes import ProbedTensor, probed_tensors, rounding_of
from rlqual.reference.adamw import AdamSettings, adam_moments, adam_weight, clip_factor, scheduled_rate
from rlqual.reference.tolerances import SMALLEST_NORMAL, epsilon

NORM = 2e-3  # relative; a float32 norm over millions of values
SWALLOWED = 0.5
_PATIENCE = 4  # updates; DeepSpeed lets an overflow pass before it lowers the scale

_UNTOUCHED = "Let nothing but the optimizer's one step an update change the weights and its state."
WEIGHT_ULPS = 2.0
SIGNED_MEAN_ULPS = 0.85  # rounding the decay's factor to float32 alone can shift the mean by about 0.65
ARITHMETIC = 1e-4  # relative; a kernel may round 1 - beta2 to float32
FAST_ARITHMETIC = 1e-3  # the 8-bit kernels take approximate powers and quotients


@dataclass(frozen=True)
class _Stepped:
    tensor: ProbedTensor
    settings: AdamSettings

    def expected_weight(self) -> Floats:
        tensor, moments = self.tensor, self.tensor.after[1:]
        if tensor.record.quantised:  # the step is taken before they are rounded
            moments = adam_moments(tensor.before, tensor.clipped, self.settings)
        return adam_weight(tensor.before.weight, *moments, self.settings)

    def errors(self) -> tuple[Floats, Floats]:
        """In units in the last place, positive away from zero; and what the step's own rounding explains."""
        tensor, expected = self.tensor, self.expected_weight()
        arithmetic = FAST_ARITHMETIC if tensor.record.quantised else ARITHMETIC
        own = (arithmetic + 4 * epsilon(tensor.record.dtype)) * abs(expected - tensor.before.weight)
        away = np.where(tensor.before.weight < 0, -1, 1)
        return (tensor.after.weight - expected) * away / tensor.ulp, own / tensor.ulp

    def moments_hold(self) -> bool:
        tensor, settings, before = self.tensor, self.settings, self.tensor.before
        first, second = adam_moments(before, tensor.clipped, settings)
        rounding, underflow = epsilon(tensor.record.dtype), SMALLEST_NORMAL.get(tensor.record.dtype, 2.0**-126)
        relative = ARITHMETIC + 4 * rounding
        fed = abs(tensor.clipped) + (0 if settings.decoupled else settings.weight_decay * abs(before.weight))
        first_limit = relative * (abs(before.first) + (1 - settings.betas[0]) * fed) + underflow + tensor.spacing[0]
        second_limit = relative * second + rounding * (fed**2 + before.second) + underflow + tensor.spacing[1]
        holds = (abs(tensor.after.first - first) <= first_limit) & (abs(tensor.after.second - second) <= second_limit)
        return bool(holds.all())


@dataclass(frozen=True)
class _WeightErrors:
    """In units in the last place."""

    worst: float
    signed_mean: float | None  # None: every step is so large that its own rounding hides a bias
    mean_allowed: float

    @property
    def hold(self) -> bool:
        return self.worst <= WEIGHT_ULPS and abs(self.signed_mean or 0) <= self.mean_allowed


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
    if update.overflowed:
        _check_skipped(case, step, update, tensors)
        return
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
            raise Failed(step, *_explain_moments(wrong))
    errors = _weight_errors(stepped)
    case.count("probes", sum(len(one.tensor.index) for one in stepped))
    case.within("largest_error_ulps", errors.worst, "ulps_allowed", WEIGHT_ULPS)
    if errors.signed_mean is not None:
        case.within("signed_mean_ulps", abs(errors.signed_mean), "signed_mean_allowed", errors.mean_allowed)
    with case.check("weights"):
        if not errors.hold:
            raise Failed(step, *_explain_weights(stepped, errors))
    with case.check("rounding"):
        _check_not_swallowed(case, step, [one.tensor for one in stepped])


def _check_skipped(case: Case, step: Step, update: Update, tensors: list[ProbedTensor]) -> None:
    case.count("skipped_steps")
    if changed := [tensor.record.name for tensor in tensors if not np.array_equal(tensor.before, tensor.after)]:
        cause = f"the scaled gradient overflowed, and yet the step changed {some(changed, 2)}"
        raise Failed(step, cause, "Step through the scaler, which skips such an update.")
    worker = step.workers[0]
    scales = [worker.updates[at].loss_scale for at in range(step.index, step.index + _PATIENCE) if at in worker.updates]
    if len(scales) == _PATIENCE and len(set(scales)) == 1:
        case.warn("optimizer", f"The loss scale stays at {update.loss_scale:g} after an overflow, so more may follow.")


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


def _with_settings(case: Case, step: Step, update: Update, tensor: ProbedTensor) -> _Stepped:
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
    return _Stepped(tensor, settings)


def _check_rate(case: Case, step: Step, tensor: str, used: float) -> None:
    declared, rate = case.declared.optimizer, scheduled_rate(case.declared, step.index)
    scale = declared.lr_scale.get(tensor, 1.0)
    peak = math.inf if declared.lr is None else declared.lr * scale * (1 + 1e-6)
    if rate is None and (used <= peak or declared.rates is not None):
        needs = "optimizer.lr" if declared.lr is None else "optimizer.schedule"
        raise Unmeasured("the schedule is not known, so each step was replayed at the rate that it used", needs)
    due = peak if rate is None else rate * scale
    # Trainers differ on whether the schedule waits while steps are skipped.
    timeline = case.continuous if step.phase == "continuous" else case.restarted
    waited = scheduled_rate(
        case.declared, step.index, sum(s.overflowed for s in timeline.steps if s.index < step.index)
    )
    for allowed in (due, due if waited is None else waited * scale):
        if math.isclose(used, allowed, rel_tol=1e-6, abs_tol=1e-9 * (declared.lr or 0)):
            return
    cause = f"the learning rate used at step {step.index} is {used:.6g}, and the declared schedule gives "
    cause += f"at most {due:.5g}" if rate is None else f"{due:.6g}"
    rates = [t.lr or 0.0 for one in case.continuous.steps for t in one.shares[0].tensors if t.name == tensor]
    keys = []
    if len(in_use := {t.lr for t in step.shares[0].tensors if t.lr is not None}) > 1:
        cause += f" (for {tensor}; others have {some(f'{other:g}' for other in sorted(in_use - {used}))})"
        if any(rate is None or math.isclose(lr, due, rel_tol=1e-6) for lr in in_use):
            keys.append("optimizer.lr_scale")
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
            cause = f"Adam's step count for {tensor.record.name} went {counts} between two steps"
            raise Failed(step, cause, _UNTOUCHED)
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


def _weight_errors(stepped: list[_Stepped]) -> _WeightErrors:
    errors, own = (np.concatenate(parts) for parts in zip(*(one.errors() for one in stepped), strict=True))
    telling = errors[own < 0.25]
    chance = 2 / np.sqrt(len(telling)) if 0 < len(telling) < 200 else 0.0  # in a mean of few roundings
    mean = float(telling.mean()) if len(telling) else None
    return _WeightErrors(float((abs(errors) - own).max(initial=0)), mean, SIGNED_MEAN_ULPS + float(chance))


def _explain_moments(one: _Stepped) -> tuple[str, str]:
    record, cause = one.tensor.record, f"the moments of {one.tensor.record.name} do not follow from its gradient"
    coupled = replace(one.settings, decoupled=not one.settings.decoupled)
    if _Stepped(one.tensor, coupled).moments_hold():
        cause = f"{cause}; they match weight decay {'kept out of' if coupled.decoupled else 'added to'} the gradient"
        return cause, "Use AdamW."
    if record.betas and _Stepped(one.tensor, replace(one.settings, betas=record.betas)).moments_hold():
        cause = f"{cause}; they match the betas {record.betas}, and {one.settings.betas} are declared"
        return cause, "Pass the betas on."
    return cause, "Check that the optimizer is plain AdamW, and keeps its moments in the weights' dtype."


def _explain_weights(stepped: list[_Stepped], errors: _WeightErrors) -> tuple[str, str]:
    off = [one for one in stepped if not _weight_errors([one]).hold] or stepped
    cause = f"the new weights are off by up to {errors.worst:.3g} units in the last place (allowed: {WEIGHT_ULPS:g})"
    if errors.signed_mean is not None:
        cause += f" and {errors.signed_mean:+.2g} on average (allowed: {errors.mean_allowed:.2g})"
    cause += f", in {some((one.tensor.record.name for one in off), 1)}"
    if all((one.tensor.after.weight == one.tensor.before.weight).all() for one in off):
        return f"{cause}; they did not move at all", "Check that the optimizer steps the tensors that the model runs."
    worst_off = max(off, key=lambda one: _weight_errors([one]).worst)
    others = ((name, settings) for name, settings in _other_settings(worst_off) if settings != worst_off.settings)
    fits = [name for name, settings in others if _weight_errors([_Stepped(worst_off.tensor, settings)]).hold]
    found = f"they match {fits[0]}" if fits else "no known formula fits"
    return f"{cause}; {found}", "Step with plain AdamW, built with the declared settings."


def _other_settings(one: _Stepped) -> Iterator[tuple[str, AdamSettings]]:
    """The plainest explanation first."""
    tensor, settings = one.tensor, one.settings
    yield "a step with no weight decay", replace(settings, weight_decay=0.0)
    yield f"the live epsilon of {tensor.record.eps}", replace(settings, eps=tensor.record.eps or 0.0)
    yield "a step with no bias correction", replace(settings, bias_correction=False)
    yield "epsilon inside the square root", replace(settings, eps_inside_root=True)
    weight, expected = tensor.before.weight, one.expected_weight()
    if settings.lr and weight.any():
        decay = settings.weight_decay + (expected - tensor.after.weight) @ weight / (weight @ weight) / settings.lr
        name = f"a weight decay of {decay:.3g} at this rate, and {settings.weight_decay:g} is declared"
        yield name, replace(settings, weight_decay=float(decay))
    if (step := expected - weight).any():
        lr = float(settings.lr * ((tensor.after.weight - weight) @ step) / (step @ step))
        yield f"a rate of {lr:.3g}, and {settings.lr:g} is declared", replace(settings, lr=lr)
