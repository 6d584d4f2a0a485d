"""Tells a gradient that the reward made from one that only a KL or entropy term made."""

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.trajectories import Segment
from rlqual.evidence.views import Step, Timeline
from rlqual.gates.objective import TrainedBatch
from rlqual.reference import token_loss
from rlqual.reference.aggregation import AGGREGATIONS, row_weights


def reward_term_pulls(timeline: Timeline, step: Step, declared: Declaration) -> bool | None:
    """For an update whose gradient is nonzero. None if the evidence cannot tell."""
    objective = declared.objective
    batch = TrainedBatch(timeline, step, declared)
    if batch.recorded_slopes is not None:
        slopes = batch.recorded_slopes.sum(axis=0)
        if not slopes[batch.credited].any():
            return False
        if objective.kl_beta == 0 and not declared.omits("objective.kl_beta"):
            return True
        scored = batch.has_reference_logprobs and all(segment.logprobs is not None for segment in batch.trained_rows)
        if scored and objective.kl_estimator in token_loss.KL_ESTIMATORS:
            return not _kl_explains(batch, slopes)
        if _follow_the_advantages(batch, slopes):
            return True
    if declared.omits("objective.kl_beta"):
        return None
    if objective.kl_beta == 0 and not objective.entropy_coef:
        return True
    if batch.witnessed is None or batch.weights is None:
        return None
    terms = batch.witnessed.by_term(np.tile(batch.weights, (3, 1)))
    observed = batch.witnessed.observed[0]
    if not (np.isfinite(terms).all() and np.isfinite(observed).all()):
        return None
    without_reward = terms[1:].T @ np.linalg.lstsq(terms[1:].T, observed)[0]
    return bool(np.linalg.norm(observed - without_reward) > batch.witnessed.tolerance * np.linalg.norm(observed))


def _follow_the_advantages(batch: TrainedBatch, slopes: Floats) -> bool:
    """A KL term knows nothing of them."""
    agreement = np.sign(batch.advantages * slopes)[batch.credited & (slopes != 0)]
    return bool(abs(agreement.mean()) > 0.8)


def _kl_explains(batch: TrainedBatch, slopes: Floats) -> bool:
    """Whether the slopes are the KL term's, under any known aggregation and any coefficient."""
    kl = np.concatenate([_kl_slopes(segment, batch.declared) for segment in batch.trained_rows])
    for by_row in [np.ones(len(batch.step.segments)), *(row_weights(name, batch.shape) for name in AGGREGATIONS)]:
        if by_row is None or not kl.any():
            continue
        weights = batch.per_token(by_row)
        factor = (slopes @ (weights * kl)) / ((weights * kl) @ (weights * kl))
        # A coefficient far above any in use would let the rounding allowance explain anything.
        rounding = 1e-6 * min(abs(factor), 1e3 * (batch.declared.objective.kl_beta or 1.0)) * np.linalg.norm(weights)
        if np.linalg.norm(slopes - factor * weights * kl) <= 1e-5 * np.linalg.norm(slopes) + rounding:
            return True
    return False


def _kl_slopes(segment: Segment, declared: Declaration) -> Floats:
    logprobs = np.asarray(segment.logprobs, float)
    old = logprobs if segment.old_logprobs is None else np.asarray(segment.old_logprobs, float)
    return token_loss.kl(logprobs, old, np.asarray(segment.ref_logprobs, float), declared.objective).slope
