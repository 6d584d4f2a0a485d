"""Which aggregation an arm has in effect, whatever it declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import Floats, Step
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.replay.hypotheses import Fit, Hypothesis, fit_gradient, fit_slopes
from rlqual.graddiff.members import Member
from rlqual.reference.aggregation import AGGREGATIONS, row_weights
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


@dataclass(frozen=True)
class _Gradient:
    """One update's, at the replayed probes."""

    update: int
    observed: Floats
    predictions: dict[str, Floats]  # by aggregation
    norm_apart: float  # this and the next are under `token_mean`
    tolerance: float


def in_effect(member: Member) -> InEffect:
    timeline, declared = member.timeline, member.declared.objective.aggregation
    taught = [step for step in timeline.steps if TrainedBatch(timeline, step, member.declared).has_signal]
    steps = [step for step in taught if np.isfinite(step.gradient_norm or 0)]
    shapes = [TrainedBatch(timeline, step, member.declared).shape for step in steps]
    known = dict.fromkeys([*AGGREGATIONS, *filter(None, [declared])])
    names = [name for name in known if all(row_weights(name, shape) is not None for shape in shapes)]
    if all(shape.rollout_tokens == shape.lengths.sum() for shape in shapes):  # it is `token_mean` here
        names = [name for name in names if name != "rollout_token_mean"]
        declared = "token_mean" if declared == "rollout_token_mean" else declared
    gradients, by_slopes = _fit_updates(member, steps, names)
    by_slopes_alone = [name for name, fits in by_slopes.items() if all(f.proportional and f.scale > 0 for f in fits)]
    if gradients:
        found = _by_gradient(gradients, names)
        # Slopes are exact in any precision, so they part what a noisy gradient cannot.
        matches = [name for name in found.matches if name in by_slopes_alone] or found.matches
        if found.verdict != "no_signal":
            found = Identification(_verdict(matches), matches, found.candidates, found.threshold)
    elif steps and all(by_slopes.values()):
        candidates = {name: Candidate(None, max(f.scaled_residual for f in fits)) for name, fits in by_slopes.items()}
        found = Identification(_verdict(by_slopes_alone), by_slopes_alone, candidates)
    else:
        found = Identification("no_signal" if timeline.steps and not taught else "unmeasured")
    as_declared = None
    if declared in found.candidates:
        as_declared = declared in found.matches and not _off_scale(found, declared)
    updates = [gradient.update for gradient in gradients] or [step.index for step in steps]
    return InEffect(declared, found, updates, as_declared, _sentence(found, declared, as_declared))


def _verdict(matches: list[str]) -> str:
    return {0: "no_match", 1: "identified"}.get(len(matches), "ambiguous")


def _fit_updates(member: Member, steps: list[Step], names: list[str]) -> tuple[list[_Gradient], dict[str, list[Fit]]]:
    """The replayed gradients, and the slopes' fits by aggregation. No fits, if the loss has no reference."""
    gradients: list[_Gradient] = []
    by_slopes: dict[str, list[Fit]] = {name: [] for name in names}
    for step in steps:
        batch = TrainedBatch(member.timeline, step, member.declared)
        by_row = {name: own for name in names if (own := row_weights(name, batch.shape)) is not None}
        hypotheses = {name: Hypothesis(name, "", own, batch.declared.objective) for name, own in by_row.items()}
        replayed = batch.replayed
        try:
            for name, hypothesis in hypotheses.items():
                if fit := fit_slopes(batch, hypothesis):
                    by_slopes[name].append(fit)
            if replayed and replayed.tolerance < USELESS_RESIDUAL and replayed.finite:
                weights = {name: batch.term_weights(one.weights, one.objective) for name, one in hypotheses.items()}
                predictions = {name: replayed.prediction(own) for name, own in weights.items()}
                apart = replayed.norm_apart(weights["token_mean"])
                tolerance = fit_gradient(batch, hypotheses["token_mean"], 0).tolerance
                gradients.append(_Gradient(step.index, replayed.observed[0], predictions, apart, tolerance))
        except Unmeasured:
            return gradients, {name: [] for name in names}
    return gradients, by_slopes


def _by_gradient(gradients: list[_Gradient], names: list[str]) -> Identification:
    """All updates share one scale, which is what parts `token_mean` from `constant`."""
    observed = np.concatenate([gradient.observed for gradient in gradients])
    predictions = {name: np.concatenate([gradient.predictions[name] for gradient in gradients]) for name in names}
    apart = np.linalg.norm([gradient.norm_apart for gradient in gradients])
    cancelling = max(1.0, float(apart / (np.linalg.norm(predictions["token_mean"]) or np.inf)))
    tolerance = max(gradient.tolerance for gradient in gradients)
    return identify(observed, predictions, min(USELESS_RESIDUAL, tolerance * cancelling))


def _off_scale(found: Identification, name: str) -> bool:
    scale = found.candidates[name].scale
    return scale is not None and abs(scale - 1) > (found.threshold or 0)


def _sentence(found: Identification, declared: str | None, as_declared: bool | None) -> str:
    if found.verdict == "no_signal":
        return "no update has a gradient from the reward, so every aggregation fits"
    if found.verdict == "unmeasured":
        return "no finite gradient with a reward signal was replayed, and the loss's slopes cannot stand in"
    says = f"declares `{declared}`" if declared else "declares no aggregation"
    if found.verdict == "no_match":
        return f"{says}, and no known aggregation gives its gradient; `rlqual audit` tries other faults"
    names = [
        f"`{name}` times {found.candidates[name].scale or 0:.4g}" if _off_scale(found, name) else f"`{name}`"
        for name in found.matches
    ]
    tie = " (these batches cannot tell them apart)" if len(names) > 1 else ""
    return f"{says}, {'but' if as_declared is False else 'and'} trains as {' or '.join(names)}{tie}"
