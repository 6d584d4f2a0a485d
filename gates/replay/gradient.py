"""gradient-replay: the gradient is that of the declared objective over the whole batch, in size and direction.

Three checks make that up: the loss has the declared slopes, a backward pass gives the gradient of its slopes, and the
gradient is the sum of all passes. A trainer may scale one and undo it in another, so their factors must multiply to 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlqual.evidence import DeclaredObjective, Floats
from rlqual.evidence.declaration import with_inferred
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import TrainedBatch, forward_dtype
from rlqual.gates.phrases import NO_OLD_LOGPROBS, some
from rlqual.gates.replay import hypotheses, passes
from rlqual.gates.replay.allowance import lacking_replay, note_trust, suspects, was_replayed
from rlqual.gates.replay.hypotheses import Fit, Hypothesis, fit_gradient, fit_slopes, normalisers
from rlqual.gates.replay.undeclared import settings_behind_gradient, settings_behind_slopes
from rlqual.reference.slopes import tokens_of, with_wider_clips
from rlqual.reference.tolerances import USELESS_RESIDUAL, epsilon, scale_tolerance

LARGEST_KL_SHARE = 0.3  # of the slopes, in a job's first updates
VISIBLE_MISMATCH = 1e-3  # nats between sampler and trainer; below it, a missing correction is lost in rounding
TENSOR_MARGIN = 20  # times the whole's tolerance: a tensor has few probes, and some are far noisier than the whole


@dataclass
class _Exercised:
    """What the updates put to the test. Their batches are too large to keep."""

    replayed: list[int] = field(default_factory=list)  # updates with a signal whose gradient was compared
    with_signal: list[int] = field(default_factory=list)  # updates of the continuous phase
    ratios: list[float] = field(default_factory=list)  # each update's least and greatest, of tokens with an advantage
    passed_a_clip: bool = False
    accumulated: bool = False
    sampler_mismatch: float = 0.0
    dropped_off_policy: bool = False
    # How far from the evidence each other formula stays, in the update that shows it best, and whether that parts them.
    residuals: dict[str, float] = field(default_factory=dict)
    told_apart: set[str] = field(default_factory=set)

    def add(self, batch: TrainedBatch, replayed: bool) -> None:
        if not batch.has_signal:
            return
        if batch.step.phase == "continuous":
            self.with_signal.append(batch.step.index)
        ratios = batch.ratios[batch.credited]  # their slopes were checked, replayed or not
        self.ratios += [float(ratios.min()), float(ratios.max())]
        objective = batch.declared.objective
        wide = with_wider_clips(objective, batch.loss_epsilon)
        self.passed_a_clip |= bool(ratios.min() < 1 - wide.clip_low or ratios.max() > 1 + wide.clip_high)
        if objective.off_policy_threshold is not None and batch.weights is not None:
            unmasked = replace(objective, off_policy_threshold=None)
            masked, whole = (batch.expected_slopes(batch.weights, own) for own in (objective, unmasked))
            self.dropped_off_policy |= not np.array_equal(masked, whole)
        if not replayed:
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


@dataclass
class _Sizes:
    """The factors of slopes and sums are exact in any precision, where a replay's is not."""

    wrong: Failed | Unmeasured | None = None  # the first update in which they do not multiply to 1
    undone_in_backward: bool = False  # as a replay showed


def gradient_replay(case: Case) -> None:
    seen, sizes = _Exercised(), _Sizes()
    note_trust(case)
    for timeline, step in case.all_steps():
        if not step.segments or step.overflowed:
            continue
        for how in ("their slopes", "their gradient", "the sum of their passes"):
            case.cover(f"updates by {how}", recorded=1)
        case.cover("trained tokens", recorded=sum(len(segment.trained) for segment in step.segments))
        with case.check("gradient"):
            batch = _with_its_denominator(case, TrainedBatch(timeline, step, case.declared))
            replayed = _replay(case, batch, sizes)
            if replayed and batch.has_signal:
                seen.replayed.append(step.index)
            if not (case.mismatches or case.blind_spots):
                seen.add(batch, replayed)
    with case.check("gradient"):
        if sizes.wrong and not sizes.undone_in_backward and (seen.replayed or case.mismatches):
            raise sizes.wrong
    case.measured["updates"] = seen.replayed
    if case.mismatches or case.blind_spots:
        return
    if not was_replayed(case):
        raise lacking_replay(case)
    if not seen.replayed:
        raise Unmeasured("the replay covered no update with a reward signal", "training.replay")
    _require_one_after_a_move(case, seen)
    _note_unexercised(case, seen)
    _note_idle_ratios(case, seen)


def _replay(case: Case, batch: TrainedBatch, sizes: _Sizes) -> bool:
    """Whether the gradient was replayed, too."""
    step, objective, sums = batch.step, case.declared.objective, batch.accumulation
    if not np.isfinite(step.gradient_norm or 0):
        raise Unmeasured(f"the gradient of update {step.index} is not finite")
    if sums is not None:
        passes.require_every_backward(batch, sums)
        passes.check_sum(case, batch, sums)
    elif any(worker.passes or worker.order for worker in case.arm.workers):  # version 1 has none
        case.could_not_look(f"the backward passes of update {step.index} were not recorded")
    replays = [seen for worker in step.workers if (seen := worker.replayed_updates.get(step.index))]
    if any(seen.by_recorded_slopes for seen in replays):
        with _unless_routers_have_a_loss(batch):
            _check_by_recorded_slopes(case, batch)
    if batch.weights is None:
        needs = "sampling.max_new_tokens" if objective.aggregation == "constant" else "objective.aggregation"
        if case.declared.omits(needs):
            raise Unmeasured(f"`{needs}` is not declared, so the loss's normaliser is not known", needs)
        raise Unmeasured(f"there is no reference formula for the aggregation `{objective.aggregation}`")
    declared = Hypothesis("", "", batch.weights, objective)
    _check_slopes(case, batch, declared)
    size = _exact_size(case, batch, declared, sizes)
    if not replays and not any(step.index in worker.row_gradients for worker in step.workers):
        return False
    skipped = next((seen.skipped for seen in replays if seen.skipped), "")
    if skipped or batch.replayed is None:
        batch.expected_slopes(declared.weights, objective)  # names an input that is lacking
        raise Unmeasured(skipped or f"the replay's gradients of update {step.index} are incomplete")
    if not (batch.replayed.finite and np.isfinite(batch.replayed.noise)):
        raise Unmeasured(f"the replay's gradient of update {step.index} is not finite")
    case.largest("noise", batch.replayed.noise)
    with _unless_routers_have_a_loss(batch):
        for rank in range(len(step.workers)):
            _check_gradient(case, batch, declared, rank)
    if size is not None:
        fit = fit_gradient(batch, declared, 0)
        sizes.undone_in_backward |= abs(fit.scale / size - 1) > max(_scale_tolerance(batch, fit), abs(size - 1) / 2)
    case.cover("updates by their gradient", compared=1)
    case.cover("trained tokens", compared=batch.shape.lengths[batch.replayed.rows].sum())
    return True


@contextmanager
def _unless_routers_have_a_loss(batch: TrainedBatch) -> Iterator[None]:
    try:
        yield
    except Failed as mismatch:
        if not any(share.gave_router_logits for share in batch.step.shares):
            raise
        raise Unmeasured(
            f"in update {batch.step.index} {mismatch.cause}. The loop asks for the routers' logits, and an auxiliary "
            "loss on them is not replayed; check once without it"
        ) from None


def _with_its_denominator(case: Case, batch: TrainedBatch) -> TrainedBatch:
    """Skipped rows may stay in it or not. If a loop has not said which, the first update that shows it decides."""
    key, objective = "data.dropped_rows_count", case.declared.objective
    is_open = case.declared.omits(key) and key not in case.declared.inferred
    if not (is_open and batch.dropped.size and (sums := batch.accumulation)):
        return batch
    right = []
    for counted in (False, True):
        weights = batch.weights_of(objective.aggregation, counted)
        fit = None if weights is None else fit_slopes(batch, Hypothesis("", "", weights, objective))
        if fit and abs(fit.scale * sums.factor - 1) <= fit.tolerance + passes.tolerance_of(batch, sums):
            right.append(counted)
    if len(right) == 1:
        case.declared = with_inferred(case.declared, {key: right[0]})
        case.infer(key, right[0])
    return TrainedBatch(batch.timeline, batch.step, case.declared)


def _exact_size(case: Case, batch: TrainedBatch, declared: Hypothesis, sizes: _Sizes) -> float | None:
    """Of the gradient, if its backward passes are right."""
    sums, slopes = batch.accumulation, fit_slopes(batch, declared)
    if sums is None or slopes is None or not (batch.has_signal and sums.total.any() and slopes.scale > 0):
        return None
    size, tolerance = slopes.scale * sums.factor, slopes.tolerance + passes.tolerance_of(batch, sums)
    tolerance *= max(1.0, float(np.linalg.norm(sums.passes) / np.linalg.norm(sums.total)))
    if abs(size - 1) > tolerance and sizes.wrong is None:
        fits = ((other, fit_slopes(batch, other)) for other in normalisers(batch))
        alike = [o.name for o, f in fits if f and f.proportional and abs(f.scale * sums.factor - 1) <= tolerance]
        sizes.wrong = Failed(batch.step, *hypotheses.explain_size(batch, Fit(abs(size - 1), size, 0, tolerance), alike))
        if declared.objective.aggregation == "constant" and case.declared.omits("objective.constant_length"):
            sizes.wrong = _undeclared(case, batch, {"constant_length": (batch.shape.constant_length or 0) / size})
    return size


def _check_by_recorded_slopes(case: Case, batch: TrainedBatch) -> None:
    """For a loss with no reference. This can fail the gate, but not pass it."""
    replayed, weights = batch.replayed, np.outer([1.0, 0.0, 0.0], np.ones(len(batch.step.segments)))
    if replayed is None or not replayed.finite or not (expected := replayed.prediction(weights)).any():
        return
    size = max(float(np.linalg.norm(expected)), replayed.norm_apart(weights))
    fit = hypotheses.fit_vectors(replayed.observed[0], expected, size, replayed.tolerance)
    if fit.proportional and fit.scale > 0:
        return
    cause = (
        f"the gradient is not that of the loss's own slopes (residual {fit.scaled_residual:.2g}, tolerance "
        f"{fit.tolerance:.2g}), so the fault lies in the model's forward or backward pass"
    )
    patched = suspects(case)
    advice = patched[1] if patched else "Look for a detach, a hook, or a term of the loss that reads the logits."
    failure = Failed(batch.step, f"{cause}; {patched[0]}" if patched else cause, advice)
    if not case.declared.omits("objective.entropy_coef"):  # which reads the logits, and has no slopes
        raise failure
    case.warn("gradient", f"In update {batch.step.index} {failure.cause}, unless the loss has an entropy term.")


def _scale_tolerance(batch: TrainedBatch, fit: Fit) -> float:
    assert batch.replayed is not None
    noise = max(batch.replayed.noise, fit.scaled_residual)  # a few rows may have met less of it than all did
    return scale_tolerance(forward_dtype(batch.step, batch.declared), noise) + fit.tolerance - batch.replayed.tolerance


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
    fits = [fit_gradient(batch, declared, rank) for rank in range(len(step.workers))] if batch.replayed else []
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
        raise Failed(batch.step, *hypotheses.explain_gradient(batch, fit, rank, odd, suspects(case)))
    # In float32, a tolerance that wide is no rounding.
    narrow = epsilon(forward_dtype(batch.step, case.declared)) > epsilon("float32")
    if not near or (fit.tolerance > USELESS_RESIDUAL and not (narrow and _is_bounded(batch, fit))):
        raise Unmeasured(
            f"in update {batch.step.index}, rounding alone moves this model's gradient too far to judge it; try float32"
        )
    _check_tensors(case, batch, declared, rank)
    if not case.within("size_residual", fit.shortfall, "size_tolerance", tolerance := _scale_tolerance(batch, fit)):
        raise Failed(
            batch.step, *hypotheses.explain_size(batch, replace(fit, residual=fit.shortfall, tolerance=tolerance), [])
        )


def _is_bounded(batch: TrainedBatch, fit: Fit) -> bool:
    """In 16 bits one odd row can double the noise, and other experts can do more. The projection still tells."""
    assert batch.replayed is not None
    return fit.tolerance <= 2 * USELESS_RESIDUAL or (
        batch.replayed.is_routed and batch.replayed.noise <= USELESS_RESIDUAL
    )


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
        raise Unmeasured(f"the replay missed update {min(missed)}")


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
        elif objective.name == "grpo" and not seen.passed_a_clip:
            case.did_not_arise("the clip's bounds: no ratio passed them by more than the loss's rounding")
    if objective.off_policy_threshold is not None and not seen.dropped_off_policy:
        case.did_not_arise("the off-policy mask: no row drifted so far")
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
        advice = "Look for a detach, a hook or a missed reduction that concerns these tensors."
        patched = suspects(case)
        raise Failed(batch.step, f"{cause}; {patched[0]}" if patched else cause, advice)
    if not near:
        raise Unmeasured(
            f"in update {batch.step.index} the gradient of {some(_names(batch, errors > USELESS_RESIDUAL), 3)} "
            f"is up to {errors.max():.0%} off, which a fault or this dtype's rounding may cause; try float32"
        )


def _by_tensor(batch: TrainedBatch, declared: Hypothesis, rank: int) -> tuple[Floats, float, list[str]]:
    """Each tensor's relative error, the tolerance for it, and the tensors that are wrong."""
    replayed = batch.replayed
    if replayed is None:
        raise Unmeasured("the update was not replayed")

    def sums(values: Floats) -> Floats:
        return np.bincount(replayed.tensor_of_column, weights=values).astype(float)

    weights = batch.term_weights(declared.weights, declared.objective)
    expected, observed = replayed.prediction(weights), replayed.observed[rank]
    due, held = np.sqrt(sums(expected**2)), np.sqrt(sums(observed**2))
    size = np.maximum(due, np.sqrt(sums(replayed.squares_apart(weights))))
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
