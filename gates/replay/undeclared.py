"""Terms of a loss that its loop did not declare, and that would explain its gradient."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.replay.hypotheses import Hypothesis, fit_gradient, fit_slopes
from rlqual.reference import token_loss

_USUAL: dict[str, tuple[Any, ...]] = {
    "kl_estimator": tuple(token_loss.KL_ESTIMATORS),
    "kl_times_ratio": (False, True),
    "importance": token_loss.IMPORTANCE_MODES,
    "importance_high": (1.0, 1.5, 2.0, 3.0, 5.0, 10.0),
    "importance_low": (0.0, 0.1, 0.5),
}


def settings_behind_slopes(batch: TrainedBatch, declared: Hypothesis) -> dict[str, Any]:
    """Keys that were left out, with values under which the slopes are right. Empty if none will do."""
    choices = {key: values for key, values in (_clips(batch, declared) | _USUAL).items() if _omitted(batch, key)}
    best, residual = _with_fitted_beta(batch, declared, declared.objective)
    for key, values in [*choices.items()] * 2:  # one key at a time, twice over
        for value in values:
            other, left = _with_fitted_beta(batch, declared, replace(best, **{key: value}))
            if left < 0.99 * residual:
                best, residual = other, left
    changes = {key: value for key, value in vars(best).items() if value != getattr(declared.objective, key)}
    return changes if residual <= 1 else {}


def settings_behind_gradient(batch: TrainedBatch, declared: Hypothesis) -> dict[str, Any]:
    """Likewise, where the slopes are right, which say nothing of the scale."""
    fits = [fit_gradient(batch, declared, rank) for rank in range(len(batch.step.workers))]
    scale = fits[0].scale
    rescaled = scale > 0 and all(fit.proportional and abs(fit.scale / scale - 1) <= fit.tolerance for fit in fits)
    if rescaled and declared.objective.aggregation == "constant" and _omitted(batch, "constant_length"):
        return {"constant_length": (batch.shape.constant_length or 0) / scale}
    return _entropy(batch, declared)


def _entropy(batch: TrainedBatch, declared: Hypothesis) -> dict[str, Any]:
    """An entropy bonus does not pass through the tokens' log-probabilities, so only the gradient shows it."""
    replayed = batch.replayed
    if replayed is None or not _omitted(batch, "entropy_coef"):
        return {}
    term = replayed.prediction(np.outer([0, 0, -1], declared.weights))
    if not term.any():
        return {}
    excess = replayed.observed[0] - replayed.prediction(batch.term_weights(declared.weights, declared.objective))
    coefficient = float(excess @ term / (term @ term))
    fitted = replace(declared, objective=replace(declared.objective, entropy_coef=coefficient))
    explains = all(fit_gradient(batch, fitted, rank).exact for rank in range(len(replayed.observed)))
    return {"entropy_coef": coefficient} if explains else {}


def _omitted(batch: TrainedBatch, key: str) -> bool:
    return batch.declared.omits(f"objective.{key}")


def _with_fitted_beta(
    batch: TrainedBatch, declared: Hypothesis, objective: DeclaredObjective
) -> tuple[DeclaredObjective, float]:
    """And the slopes' residual, in tolerances."""
    try:
        if _omitted(batch, "kl_beta") and batch.has_reference_logprobs and batch.recorded_slopes is not None:
            reward, kl = batch.slopes_by_term(declared.weights, replace(objective, kl_beta=1.0))
            terms = np.nan_to_num(np.stack([reward, kl], axis=1))
            factors = np.linalg.lstsq(terms, np.nan_to_num(batch.recorded_slopes.sum(axis=0)))[0]
            beta = factors[1] / factors[0] if reward.any() else factors[1]
            objective = replace(objective, kl_beta=max(0.0, float(f"{beta:.5g}")))
        fit = fit_slopes(batch, replace(declared, objective=objective))
    except Unmeasured:
        return objective, np.inf
    return objective, fit.scaled_residual / fit.tolerance if fit and fit.scale > 0 else np.inf


def _clips(batch: TrainedBatch, declared: Hypothesis) -> dict[str, tuple[Any, ...]]:
    """Each bound lies just inside the nearest ratio whose token has lost its slope."""
    if batch.recorded_slopes is None:
        return {}
    unclipped = replace(declared.objective, clip_low=np.inf, clip_high=np.inf, dual_clip=None, kl_beta=0.0)
    try:
        whole = batch.expected_slopes(declared.weights, unclipped)[0]
    except Unmeasured:  # a user's loss may have no form without its bounds
        return {}
    kept = abs(batch.recorded_slopes.sum(axis=0)[whole != 0] / whole[whole != 0])
    if not len(kept):
        return {}
    clipped, ratios, raised = kept < 0.2 * np.quantile(kept, 0.9), batch.ratios[whole != 0], whole[whole != 0] < 0
    inside = 1 - 1e-6
    dual = ratios[clipped & ~raised & (ratios > 1)].min(initial=np.inf)
    return {
        "clip_high": (float((ratios[clipped & raised & (ratios > 1)].min(initial=np.inf) - 1) * inside),),
        "clip_low": (float((1 - ratios[clipped & ~raised & (ratios < 1)].max(initial=-np.inf)) * inside),),
        "dual_clip": (float(dual * inside) if np.isfinite(dual) else None,),
    }
