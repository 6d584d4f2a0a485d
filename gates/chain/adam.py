"""adam-state-change: the reward's gradient reaches Adam's moments, and through them the weights."""

import math

import numpy as np

from rlqual.evidence.views import Step
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.chain.reward_term import reward_term_pulls
from rlqual.gates.chain.signal import has_signal, lacks_advantages
from rlqual.gates.needs import PROBES, needs
from rlqual.gates.probes import ProbedTensor, probed_tensors
from rlqual.gates.rounding import rounding_of
from rlqual.reference.adamw import AdamSettings, adam_step
from rlqual.reference.tolerances import epsilon, unit_in_last_place

ROUNDING_ULPS = 2
MOVED_SHARE = 0.001  # of the probes
SMALLEST_WEIGHT = 1e-6  # that counts towards the usual size
KEEP_STATE = "Build the optimizer once, and keep its state between updates."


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
            cause = (
                f"the optimizer is {str(name).upper()}, not of the Adam family, so there is no Adam state to qualify"
            )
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
        raise case.never_seen(
            "the optimizer holds none of the model's tensors", "Build it from the model that is trained."
        )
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
        raise case.never_seen(
            "Adam's moments are what a zero gradient would leave",
            "Check that nothing clears the gradient between the backward pass and the step.",
        )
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
        return case.never_seen(
            "the learning rate is 0 in every update, so the gradient changes Adam's moments but no weight",
            "Set optimizer.lr above 0.",
        )
    rounding = rounding_of(_tensors(fastest), case.declared.optimizer.lr)
    if rounding and rounding.dtype != "float32" and rounding.would_move < 0.5:
        return case.never_seen(rounding.cause, rounding.advice, "rounding")
    return case.never_seen(
        f"at a learning rate of {rate:g} the weights end within rounding of where a zero gradient would leave them",
        "Raise optimizer.lr, and check that the optimizer steps the tensors that the model runs.",
    )


def _require_counting(case: Case, steps: list[Step]) -> None:
    counts: dict[str, int] = {}
    for step in steps:
        for tensor in step.shares[0].tensors:
            if tensor.step_after is None or tensor.gradient_norm is None or not step.shares[0].optimizer_steps:
                continue
            last = max(counts.get(tensor.name, 0), tensor.step_before or 0)
            if tensor.step_after <= last:
                cause = f"Adam's step count for {tensor.name} goes from {last} to {tensor.step_after}"
                raise Failed(step, cause, KEEP_STATE)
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
        first = abs(after.first - idle.first) > relative * abs(idle.first)
        return np.asarray(first & (after.first != before.first) & (after.second > idle.second))
    resting = idle.weight if what == "weights" else before.weight * (1 - record.lr * decay)
    rounding = ROUNDING_ULPS * np.maximum(tensor.ulp, least_ulp) + 1e-4 * abs(resting - before.weight)
    return np.asarray((abs(after.weight - resting) > rounding) & (after.weight != before.weight))
