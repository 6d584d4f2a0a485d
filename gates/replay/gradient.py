"""gradient-replay: the gradient is that of the declared objective over the whole batch, in size and direction."""

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import TrainedBatch, WitnessedGradients
from rlqual.gates.replay.hypotheses import (
    Hypothesis,
    explain_gradient,
    explain_slopes,
    fit_gradient,
    fit_slopes,
    normalisers,
)
from rlqual.gates.wording import some
from rlqual.reference.errors import NoReference
from rlqual.reference.slopes import advantage_of, completion_offsets

USELESS_TOLERANCE = 0.5
VISIBLE_MISMATCH = 1e-3  # nats between sampler and trainer; below it, a missing correction is lost in rounding


def gradient_replay(case: Case) -> None:
    replayed: list[TrainedBatch] = []
    reason = "the witness attended no update with a reward signal; it needs the live model, and training.replay on"
    for timeline, step in case.all_steps():
        batch = TrainedBatch(timeline, step, case.declared)
        if not step.rows or not np.isfinite(step.gradient_norm or 0):
            continue
        if batch.weights is None:
            raise Unmeasured(
                f"there is no reference formula for the aggregation `{case.declared.objective.aggregation}`"
            )
        skipped = [seen.skipped for worker in step.workers if (seen := worker.witnessed_updates.get(step.index))]
        reason = next(filter(None, skipped), reason)
        try:
            has_signal = _replay(case, batch, Hypothesis("", "", batch.weights, case.declared.objective))
        except NoReference as missing:
            reason = str(missing)
        else:
            replayed += [batch] * has_signal
    if not replayed:
        raise Unmeasured(reason)
    if not all(np.isfinite(step.gradient_norm or 0) for _, step in case.all_steps()):
        raise Unmeasured("a gradient is not finite")
    case.measured["updates"] = [batch.step.index for batch in replayed]
    _note_unexercised(case, replayed)


def _replay(case: Case, batch: TrainedBatch, declared: Hypothesis) -> bool:
    """Whether a witnessed gradient with a reward signal matched."""
    witnessed, slopes = batch.witnessed, fit_slopes(batch, declared)
    fits = [fit_gradient(batch, declared, rank) for rank in range(len(batch.step.workers))] if witnessed else []
    for fit in fits:
        case.largest("residual", fit.residual)
        case.largest("tolerance", fit.tolerance)
    if slopes is not None:
        case.largest("slope_residual", slopes.scaled_residual)
        case.largest("slope_tolerance", slopes.tolerance)
        # Slopes are exact in any precision, but a loss may also reach the model by a way that they do not see.
        overruled = bool(fits) and all(fit.exact and 3 * fit.tolerance < slopes.scaled_residual for fit in fits)
        if not (slopes.proportional and slopes.scale > 0) and not overruled:
            raise Failed(batch.step, *explain_slopes(batch, declared, slopes))
    if witnessed is None:
        return False
    if not (np.isfinite(witnessed.terms).all() and np.isfinite(witnessed.noise)):
        raise Unmeasured(f"the witness's gradient of update {batch.step.index} is not finite")
    if witnessed.tolerance > USELESS_TOLERANCE:
        raise NoReference("rounding alone moves this model's gradient too far to judge it; try float32")
    case.largest("noise", witnessed.noise)
    for rank, fit in enumerate(fits):
        if not fit.exact:
            raise Failed(batch.step, *explain_gradient(batch, declared, fit, rank, _odd_tensors(batch, declared, rank)))
        if odd := _odd_tensors(batch, declared, rank):
            raise Failed(
                batch.step,
                f"the gradient is right as a whole, but not in {len(odd)} tensors ({some(odd, 3)})",
                "Look for a detach, a hook or a missed reduction that concerns these tensors.",
            )
    return any(row.trained and advantage_of(row, batch.timeline.sample_of(row)) for row in batch.step.rows)


def _odd_tensors(batch: TrainedBatch, declared: Hypothesis, rank: int) -> list[str]:
    """One small tensor weighs nothing in the whole, so each is also judged alone, more loosely."""
    witnessed = batch.witnessed
    if witnessed is None:
        return []
    rows = batch.row_gradients(declared.weights, declared.objective)
    expected, observed = rows.sum(axis=0), witnessed.observed[rank]
    size = np.maximum(_norms(witnessed, expected**2), _norms(witnessed, (rows**2).sum(axis=0)))
    floor = 0.01 * np.median(size[size > 0]) if size.any() else 0.0  # some gradients are 0 but for rounding
    error = _norms(witnessed, (observed - expected) ** 2)
    wrong = error > 20 * fit_gradient(batch, declared, rank).tolerance * (size + floor)
    absent = (_norms(witnessed, observed**2) == 0) & (_norms(witnessed, expected**2) > 0.1 * size + floor)
    return [batch.step.shares[0].tensors[tensor].name for tensor in np.flatnonzero(wrong | absent)]


def _norms(witnessed: WitnessedGradients, squares: Floats) -> Floats:  # [tensor]
    return np.sqrt(np.bincount(witnessed.tensor_of_column, weights=squares))


def _note_unexercised(case: Case, replayed: list[TrainedBatch]) -> None:
    objective, first = case.declared.objective, case.arm.continuous.workers[0]
    initial = first.start.fingerprints if first.start else None
    states = [first.updates[b.step.index - 1].state for b in replayed[1:] if b.step.index - 1 in first.updates]
    if not any(state and state.weights != initial for state in states):
        case.did_not_arise("an update after the weights have moved")
    if len(case.arm.continuous.workers) == 1:
        case.did_not_arise("reduction over several workers")
    if all(row.micro_batch == 0 for batch in replayed for row in batch.step.rows):
        case.did_not_arise("accumulation over micro-batches")
    _note_idle_ratios(case, replayed)

    # How far from the evidence each other formula stays, in the update that shows it best.
    residuals: dict[str, float] = {}
    hidden: dict[str, bool] = {}
    for batch in replayed:
        for other in normalisers(batch):
            fit, slopes = fit_gradient(batch, other, 0), fit_slopes(batch, other)
            residuals[other.name] = max(residuals.get(other.name, 0.0), fit.residual)
            hidden[other.name] = hidden.get(other.name, True) and fit.exact and (slopes is None or slopes.proportional)
    if apart := {name: residual for name, residual in residuals.items() if not hidden[name]}:
        nearest = min(apart, key=lambda name: apart[name])
        case.measured.update(nearest_other_formula=nearest, nearest_other_residual=apart[nearest])
    if alike := [name for name, same in hidden.items() if same]:
        case.did_not_arise(f"telling `{objective.aggregation}` from {some(alike, 8)}: on these batches they are alike")


def _note_idle_ratios(case: Case, replayed: list[TrainedBatch]) -> None:
    """A clip that no ratio reaches, or a correction with nothing to correct, could be missing unseen."""
    objective = case.declared.objective
    if objective.name == "grpo" and objective.score_centering is None:
        rows = (row for _, step in case.all_steps() for row in step.rows if row.logprobs and row.old_logprobs)
        ratios = np.exp([gap for row in rows for gap in np.array(row.logprobs) - np.array(row.old_logprobs)])
        if (ratios == 1).all():
            case.did_not_arise("the clipped ratio: every update is on-policy")
        elif 1 - objective.clip_low <= ratios.min() and ratios.max() <= 1 + objective.clip_high:
            case.did_not_arise("the clip's bounds: no ratio reached them")
    corrected = objective.score_centering is not None or objective.importance != "none"
    if corrected and max(map(_sampler_mismatch, replayed)) < VISIBLE_MISMATCH:
        what = "importance weights" if objective.score_centering is None else "score centering"
        case.did_not_arise(f"{what}: the sampler's probabilities equal the trainer's, which leaves nothing to correct")


def _sampler_mismatch(batch: TrainedBatch) -> float:
    largest = 0.0
    for row in batch.scored_rows:
        sample = batch.timeline.sample_of(row)
        if sample and sample.logprobs and (offsets := completion_offsets(row, sample)):
            # Importance weights compare the sampler with the old policy, and centering with the current one.
            own = row.logprobs if batch.declared.objective.score_centering else row.old_logprobs or row.logprobs
            largest = max(largest, float(abs(np.array(own) - np.take(sample.logprobs, offsets)).max()))
    return largest
