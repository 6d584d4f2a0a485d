"""gradient-replay: the gradient is that of the declared objective over the whole batch, in size and direction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlqual.evidence import DeclaredObjective, Floats
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import TrainedBatch, forward_dtype
from rlqual.gates.phrases import NO_OLD_LOGPROBS, some
from rlqual.gates.replay import hypotheses
from rlqual.gates.replay.hypotheses import Fit, Hypothesis, fit_gradient, fit_slopes, normalisers
from rlqual.gates.replay.undeclared import settings_behind_gradient, settings_behind_slopes
from rlqual.reference.slopes import tokens_of
from rlqual.reference.tolerances import USELESS_RESIDUAL, epsilon

LARGEST_KL_SHARE = 0.3  # of the slopes, in a job's first updates
VISIBLE_MISMATCH = 1e-3  # nats between sampler and trainer; below it, a missing correction is lost in rounding
TENSOR_MARGIN = 20  # times the whole's tolerance: a tensor has few probes, and some are far noisier than the whole


@dataclass
class _Exercised:
    """What the updates put to the test. Their batches are too large to keep."""

    replayed: list[int] = field(default_factory=list)  # updates with a signal whose gradient was compared
    with_signal: list[int] = field(default_factory=list)  # updates of the continuous phase
    ratios: list[float] = field(default_factory=list)  # each update's least and greatest, of tokens with an advantage
    accumulated: bool = False
    sampler_mismatch: float = 0.0
    # How far from the evidence each other formula stays, in the update that shows it best, and whether that parts them.
    residuals: dict[str, float] = field(default_factory=dict)
    told_apart: set[str] = field(default_factory=set)

    def add(self, batch: TrainedBatch, witnessed: bool) -> None:
        if not batch.has_signal:
            return
        if batch.step.phase == "continuous":
            self.with_signal.append(batch.step.index)
        ratios = batch.ratios[batch.credited]  # their slopes were checked, witnessed or not
        self.ratios += [float(ratios.min()), float(ratios.max())]
        if not witnessed:
            return
        self.accumulated |= any(segment.micro_batch != 0 for segment in batch.step.segments)
        if _corrects_for_the_sampler(batch.declared.objective):
            for segment in (row for row in batch.scored_rows if len(row.trained)):
                tokens = tokens_of(segment, batch.timeline.sample_of(segment))
                # Importance weights compare the sampler with the old policy, and centering with the current one.
                own = tokens.logprobs if batch.declared.objective.score_centering else tokens.old
                self.sampler_mismatch = max(self.sampler_mismatch, float(abs(own - tokens.sampler).max()))
        for other in normalisers(batch):
            fit, slopes = fit_gradient(batch, other, 0), fit_slopes(batch, other)
            self.residuals[other.name] = max(self.residuals.get(other.name, 0.0), fit.residual)
            if not (fit.exact and (slopes is None or slopes.proportional)):
                self.told_apart.add(other.name)


def gradient_replay(case: Case) -> None:
    seen = _Exercised()
    for timeline, step in case.all_steps():
        if not step.segments:
            continue
        case.cover("updates by their slopes", recorded=1)
        case.cover("updates by their gradient", recorded=1)
        with case.check("gradient"):
            batch = TrainedBatch(timeline, step, case.declared)
            witnessed = _replay(case, batch)
            if witnessed and batch.has_signal:
                seen.replayed.append(step.index)
            if not (case.mismatches or case.blind_spots):
                seen.add(batch, witnessed)
    case.measured["updates"] = seen.replayed
    if case.mismatches or case.blind_spots:
        return
    if not seen.replayed:
        raise Unmeasured("the witness attended no update with a reward signal", "training.replay")
    _require_one_after_a_move(case, seen)
    _note_unexercised(case, seen)
    _note_idle_ratios(case, seen)


def _replay(case: Case, batch: TrainedBatch) -> bool:
    """Whether the gradient was witnessed, too."""
    step, objective = batch.step, case.declared.objective
    if batch.weights is None:
        needs = "sampling.max_new_tokens" if objective.aggregation == "constant" else "objective.aggregation"
        if case.declared.omits(needs):
            raise Unmeasured(f"`{needs}` is not declared, so the loss's normaliser is not known", needs)
        raise Unmeasured(f"there is no reference formula for the aggregation `{objective.aggregation}`")
    if not np.isfinite(step.gradient_norm or 0):
        raise Unmeasured(f"the gradient of update {step.index} is not finite")
    declared = Hypothesis("", "", batch.weights, objective)
    _check_slopes(case, batch, declared)
    witnesses = [seen for worker in step.workers if (seen := worker.witnessed_updates.get(step.index))]
    if not witnesses and not any(step.index in worker.row_gradients for worker in step.workers):
        return False
    if batch.witnessed is None:
        batch.expected_slopes(declared.weights, objective)  # names an input that is lacking
        skipped = next((seen.skipped for seen in witnesses if seen.skipped), "")
        raise Unmeasured(skipped or f"the witness's gradients of update {step.index} are incomplete")
    if not (batch.witnessed.finite and np.isfinite(batch.witnessed.noise)):
        raise Unmeasured(f"the witness's gradient of update {step.index} is not finite")
    case.largest("noise", batch.witnessed.noise)
    for rank in range(len(step.workers)):
        _check_gradient(case, batch, declared, rank)
    case.cover("updates by their gradient", compared=1)
    return True


def _check_slopes(case: Case, batch: TrainedBatch, declared: Hypothesis) -> None:
    if batch.recorded_slopes is None and batch.step.trained_rows:
        case.could_not_look("the loss's slopes were not recorded; that needs the very tensor that it is computed from")
        return
    fit = fit_slopes(batch, declared)
    if batch.has_signal and (fit is None or (fit.tolerance > USELESS_RESIDUAL and fit.proportional)):
        case.could_not_look("the advantages are so small that the KL term's rounding hides their slopes")
        return
    case.cover("updates by their slopes", compared=1)
    if fit is None:
        return
    if case.within("slope_residual", fit.scaled_residual, "slope_tolerance", fit.tolerance) and fit.scale > 0:
        return
    if not batch.has_signal and fit.proportional and fit.scale == 0:
        return  # no slope was due, and there is none
    raise _wrong_slopes(case, batch, declared, fit)


def _wrong_slopes(case: Case, batch: TrainedBatch, declared: Hypothesis, fit: Fit) -> Failed | Unmeasured:
    step, omits = batch.step, case.declared.omits
    if settings := settings_behind_slopes(batch, declared):
        return _undeclared(case, batch, settings)
    fits = [fit_gradient(batch, declared, rank) for rank in range(len(step.workers))] if batch.witnessed else []
    if fits and all(whole.exact and 3 * whole.tolerance < fit.scaled_residual for whole in fits):
        return Unmeasured(
            f"in update {step.index} the gradient is the declared one, but the slopes by the recorded "
            "log-probabilities are not, so the loss also reaches the model by another way"
        )
    cause, advice, known = hypotheses.explain_slopes(batch, declared, fit)
    without_old = {segment.rollout for segment in step.segments if segment.old_logprobs is None}
    batches = filter(None, map(batch.timeline.batch, without_old))
    if not known and omits("old_logprobs=") and any(one.after_update < step.index - 1 for one in batches):
        return Unmeasured(NO_OLD_LOGPROBS, "old_logprobs=")
    # A KL term has no slope until the weights move, and cannot be fitted without its reference.
    unseen_kl = omits("objective.kl_beta") and any(segment.ref_logprobs is None for segment in step.segments)
    if not known and unseen_kl and step.index > 1 and (fit.scaled_residual < LARGEST_KL_SHARE or not batch.has_signal):
        return Unmeasured(
            f"in update {step.index} {cause}. A KL term would; declare `objective.kl_beta`, as 0 if there is none"
        )
    return Failed(step, cause, advice)


def _undeclared(case: Case, batch: TrainedBatch, settings: dict[str, Any]) -> Failed | Unmeasured:
    shown = {key: f"{value:.3g}" if isinstance(value, float) else value for key, value in settings.items()}
    named = ", ".join(f"{key} {value}" for key, value in shown.items())
    mismatch = Failed(batch.step, f"the gradient of update {batch.step.index} fits {named}", "")
    return case.unless_left_out(mismatch, *(f"objective.{key}" for key in settings))


def _check_gradient(case: Case, batch: TrainedBatch, declared: Hypothesis, rank: int) -> None:
    fit = fit_gradient(batch, declared, rank)
    # Without a signal the gradient may be a KL term's rounding and no more, which only must stay that small.
    if fit.exact and fit.tolerance > USELESS_RESIDUAL and not batch.has_signal and fit_slopes(batch, declared) is None:
        return
    limit = min(fit.tolerance, USELESS_RESIDUAL) if fit.exact else fit.tolerance
    near = case.within("residual", fit.residual, "tolerance", limit)
    if not fit.exact:
        if settings := settings_behind_gradient(batch, declared):
            raise _undeclared(case, batch, settings)
        _, _, odd = _by_tensor(batch, declared, rank)
        raise Failed(batch.step, *hypotheses.explain_gradient(batch, declared, fit, rank, odd))
    # In 16 bits one odd row can double the noise, so half the margin will do. In float32 such noise is no rounding.
    narrow = epsilon(forward_dtype(batch.step, case.declared)) > epsilon("float32")
    if not near or fit.tolerance > USELESS_RESIDUAL * (2 if narrow else 1):
        raise Unmeasured(
            f"in update {batch.step.index}, rounding alone moves this model's gradient too far to judge it; try float32"
        )
    _check_tensors(case, batch, declared, rank)


def _require_one_after_a_move(case: Case, seen: _Exercised) -> None:
    """At the initial weights every ratio is 1 and the KL term has no slope, so a first update shows little."""
    first = min(seen.with_signal, default=0)
    probes = case.arm.continuous.workers[0].probes if seen.with_signal else {}
    moves = (i for i in sorted(probes) if i >= first and (probes[i].weight_before != probes[i].weight_after).any())
    moved = next(moves, np.inf)
    due = [index for index in seen.with_signal if index > moved]
    if not due:
        case.did_not_arise("an update after the weights have moved")
    if missed := {first, *due[:1]} - set(seen.replayed):
        raise Unmeasured(f"the witness missed update {min(missed)}")


def _note_unexercised(case: Case, seen: _Exercised) -> None:
    if len(case.arm.continuous.workers) == 1:
        case.did_not_arise("reduction over several workers")
    if not seen.accumulated:
        case.did_not_arise("accumulation over micro-batches")
    if apart := [name for name in seen.residuals if name in seen.told_apart]:
        nearest = min(apart, key=lambda name: seen.residuals[name])
        case.measured.update(nearest_other_formula=nearest, nearest_other_residual=seen.residuals[nearest])
    if alike := [name for name in seen.residuals if name not in seen.told_apart]:
        aggregation = case.declared.objective.aggregation
        case.did_not_arise(f"telling `{aggregation}` from {some(alike, 8)}: on these batches they are alike")


def _note_idle_ratios(case: Case, seen: _Exercised) -> None:
    """A clip that no ratio reaches, or a correction with nothing to correct, could be missing unseen."""
    objective, least, greatest = case.declared.objective, min(seen.ratios), max(seen.ratios)
    if objective.name != "rltt" and objective.score_centering is None:
        if least == greatest == 1:
            case.did_not_arise("the clipped ratio: every update is on-policy")
        elif objective.name == "grpo" and 1 - objective.clip_low <= least and greatest <= 1 + objective.clip_high:
            case.did_not_arise("the clip's bounds: no ratio reached them")
    if _corrects_for_the_sampler(objective) and seen.sampler_mismatch < VISIBLE_MISMATCH:
        what = "importance weights" if objective.score_centering is None else "score centering"
        case.did_not_arise(f"{what}: the sampler's probabilities equal the trainer's, which leaves nothing to correct")


def _corrects_for_the_sampler(objective: DeclaredObjective) -> bool:
    return objective.score_centering is not None or objective.importance != "none"


def _check_tensors(case: Case, batch: TrainedBatch, declared: Hypothesis, rank: int) -> None:
    """Each alone, as a small one weighs nothing in the whole."""
    errors, tolerance, odd = _by_tensor(batch, declared, rank)
    near = case.within("tensor_residual", errors.max(), "tensor_tolerance", min(tolerance, USELESS_RESIDUAL))
    if odd:
        cause = f"the gradient is right as a whole, but not in {len(odd)} tensors ({some(odd, 3)})"
        raise Failed(batch.step, cause, "Look for a detach, a hook or a missed reduction that concerns these tensors.")
    if not near:
        raise Unmeasured(
            f"in update {batch.step.index} the gradient of {some(_names(batch, errors > USELESS_RESIDUAL), 3)} "
            f"is up to {errors.max():.0%} off, which a fault or this dtype's rounding may cause; try float32"
        )


def _by_tensor(batch: TrainedBatch, declared: Hypothesis, rank: int) -> tuple[Floats, float, list[str]]:
    """Each tensor's relative error, the tolerance for it, and the tensors that are wrong."""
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
    tolerance = TENSOR_MARGIN * fit_gradient(batch, declared, rank).tolerance
    # No rounding turns a solid gradient to 0, or turns it round at its full size.
    solid = due > 0.1 * size + floor
    negated = (np.sqrt(sums((observed + expected) ** 2)) < 0.2 * error) & (sums((expected != 0).astype(float)) >= 8)
    return errors, tolerance, _names(batch, ~(errors <= tolerance) | (solid & ((held == 0) | negated)))


def _names(batch: TrainedBatch, chosen: NDArray[np.bool_]) -> list[str]:
    return [batch.step.shares[0].tensors[tensor].name for tensor in np.flatnonzero(chosen)]
