"""Which aggregation an arm has in effect, whatever it declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence.arrays import Floats
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.replay.hypotheses import Hypothesis, fit_gradient, fit_slopes
from rlqual.graddiff.members import Member
from rlqual.reference.aggregation import AGGREGATIONS, row_weights
from rlqual.reference.slopes import advantage_of
from rlqual.reference.tolerances import USELESS_RESIDUAL


@dataclass(frozen=True)
class Candidate:
    scale: float | None  # None: it predicts no gradient, or only the loss's slopes were seen
    residual: float


@dataclass(frozen=True)
class Identification:
    verdict: str  # identified, ambiguous, no_match, no_signal; or unmeasured
    matches: list[str] = field(default_factory=list)
    candidates: dict[str, Candidate] = field(default_factory=dict)
    threshold: float | None = None


@dataclass(frozen=True)
class InEffect:
    declared: str | None
    found: Identification
    updates: list[int]
    as_declared: bool | None  # None: it cannot be told
    sentence: str


def identify(observed: Floats, predictions: Mapping[str, Floats], threshold: float) -> Identification:
    """A tie is reported, never broken by the smaller residual."""
    if not observed.any():
        return Identification("no_signal")
    candidates = {}
    for name, predicted in predictions.items():
        scale = float(observed @ predicted / (predicted @ predicted)) if predicted.any() else None
        residual = np.linalg.norm(observed - (scale or 0.0) * predicted) / np.linalg.norm(observed)
        candidates[name] = Candidate(scale, float(residual))
    matches = [name for name, fit in candidates.items() if (fit.scale or 0) > 0 and fit.residual <= threshold]
    return Identification(_verdict(matches), matches, candidates, threshold)


def in_effect(member: Member) -> InEffect:
    timeline, declared = member.timeline, member.declared.objective.aggregation
    steps = [s for s in timeline.steps if any(r.trained and advantage_of(r, timeline.sample_of(r)) for r in s.rows)]
    batches = [TrainedBatch(timeline, step, member.declared) for step in steps if np.isfinite(step.gradient_norm or 0)]
    names = [name for name in AGGREGATIONS if all(row_weights(name, batch.shape) is not None for batch in batches)]
    if all(batch.shape.rollout_tokens == batch.shape.lengths.sum() for batch in batches):  # it is `token_mean` here
        names = [name for name in names if name != "rollout_token_mean"]
        declared = "token_mean" if declared == "rollout_token_mean" else declared
    witnessed = [
        batch
        for batch in batches
        if batch.witnessed and batch.witnessed.tolerance < USELESS_RESIDUAL and np.isfinite(batch.witnessed.terms).all()
    ]
    by_slopes = {name: _slope_residuals(batches, name) for name in names}
    if witnessed:
        found = _by_gradient(witnessed, names)
        # Slopes are exact in any precision, so they part what a noisy gradient cannot.
        matches = [name for name in found.matches if all(fits for _, fits in by_slopes[name])] or found.matches
        if found.verdict != "no_signal":
            found = Identification(_verdict(matches), matches, found.candidates, found.threshold)
    elif batches and all(by_slopes.values()):
        matches = [name for name, own in by_slopes.items() if all(fits for _, fits in own)]
        candidates = {name: Candidate(None, max(residual for residual, _ in own)) for name, own in by_slopes.items()}
        found = Identification(_verdict(matches), matches, candidates)
    else:
        found = Identification("no_signal" if timeline.steps and not steps else "unmeasured")
    as_declared = _as_declared(found, declared)
    updates = [batch.step.index for batch in witnessed or batches]
    return InEffect(declared, found, updates, as_declared, _sentence(found, declared, as_declared))


def _verdict(matches: list[str]) -> str:
    return "no_match" if not matches else "identified" if len(matches) == 1 else "ambiguous"


def _hypothesis(batch: TrainedBatch, name: str) -> Hypothesis:
    weights = row_weights(name, batch.shape)
    if weights is None:
        raise Unmeasured(f"`{name}` needs a number that is not declared")
    return Hypothesis(name, "", weights, batch.declared.objective)


def _by_gradient(batches: list[TrainedBatch], names: list[str]) -> Identification:
    """All updates share one scale, which is what parts `token_mean` from `constant`."""
    observed = np.concatenate([batch.witnessed.observed[0] for batch in batches if batch.witnessed])
    rows = {
        name: [b.row_gradients(_hypothesis(b, name).weights, b.declared.objective) for b in batches] for name in names
    }
    predictions = {name: np.concatenate([own.sum(axis=0) for own in each]) for name, each in rows.items()}
    tolerance = max(fit_gradient(batch, _hypothesis(batch, "token_mean"), 0).tolerance for batch in batches)
    # Rows may cancel, and their rounding errors do not.
    apart, summed = (
        np.linalg.norm([np.linalg.norm(own) for own in rows["token_mean"]]),
        np.linalg.norm(predictions["token_mean"]),
    )
    return identify(
        observed, predictions, min(USELESS_RESIDUAL, tolerance * max(1.0, float(apart / (summed or np.inf))))
    )


def _slope_residuals(batches: list[TrainedBatch], name: str) -> list[tuple[float, bool]]:
    try:
        fits = [fit_slopes(batch, _hypothesis(batch, name)) for batch in batches]
    except Unmeasured:
        return []
    return [(fit.scaled_residual, fit.proportional and fit.scale > 0) for fit in fits if fit]


def _as_declared(found: Identification, declared: str | None) -> bool | None:
    if declared not in found.candidates:
        return None
    return declared in found.matches and not _off_scale(found, declared)


def _off_scale(found: Identification, name: str) -> bool:
    scale = found.candidates[name].scale
    return scale is not None and abs(scale - 1) > (found.threshold or 0)


def _sentence(found: Identification, declared: str | None, as_declared: bool | None) -> str:
    if found.verdict == "no_signal":
        return "no update has a gradient from the reward, so every aggregation fits"
    if found.verdict == "unmeasured":
        return "no finite gradient with a reward signal was witnessed, and the loss's slopes cannot stand in"
    says = f"declares `{declared}`" if declared else "declares no aggregation"
    if found.verdict == "no_match":
        return f"{says}, and no known aggregation gives its gradient; `rlqual audit` tries other faults"
    names = [
        f"`{name}`" + f" times {found.candidates[name].scale or 0:.4g}" * _off_scale(found, name)
        for name in found.matches
    ]
    tie = " (these batches cannot tell them apart)" * (len(names) > 1)
    return f"{says}, {'but' if as_declared is False else 'and'} trains as {' or '.join(names)}{tie}"
