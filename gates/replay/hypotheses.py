"""Known wrong objectives, and which of them reproduce an update's gradient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective, Floats
from rlqual.gates.objective import TrainedBatch
from rlqual.reference import token_loss, tolerances
from rlqual.reference.aggregation import mean_of_means_divisor
from rlqual.reference.formulas import LOSS, Changes
from rlqual.reference.registry import IN_FORCE
from rlqual.reference.slopes import loss_of

DIVIDE = "Count the denominator over the whole update and all workers, and hand it to every micro-batch."
_DECLARE = "Follow the setting to the loss, or declare the formula that you mean."
OPPOSITE = "the gradient points the opposite way, so updates lower the reward", "Negate the objective exactly once."


@dataclass(frozen=True)
class Hypothesis:
    name: str
    advice: str
    weights: Floats  # [row]
    objective: DeclaredObjective
    names_declared: bool = False  # `name` says what was declared in its place


@dataclass(frozen=True)
class Fit:
    residual: float  # relative
    scale: float  # the factor that brings the prediction nearest
    scaled_residual: float
    tolerance: float
    shortfall: float = 0.0  # the part of the residual that lies along the prediction

    @property
    def exact(self) -> bool:
        return self.residual <= self.tolerance

    @property
    def proportional(self) -> bool:
        return self.scaled_residual <= self.tolerance


def fit_gradient(batch: TrainedBatch, hypothesis: Hypothesis, rank: int) -> Fit:
    if batch.replayed is None:
        raise Unmeasured("the update was not replayed")
    weights = batch.term_weights(hypothesis.weights, hypothesis.objective)
    expected = batch.replayed.prediction(weights)
    size = max(float(np.linalg.norm(expected)), batch.replayed.norm_apart(weights))
    slopes = float(np.linalg.norm(batch.expected_slopes(hypothesis.weights, hypothesis.objective)))
    rounding = batch.slope_rounding(hypothesis.weights) / slopes if slopes else 0.0
    return fit_vectors(batch.replayed.observed[rank], expected, size, batch.replayed.tolerance + rounding)


def fit_slopes(batch: TrainedBatch, hypothesis: Hypothesis) -> Fit | None:
    """None if they were not recorded, or lie within their own rounding.

    Their scale says nothing: a loss may be multiplied before the backward pass, and divided after it.
    """
    recorded = batch.recorded_slopes
    if recorded is None:
        return None
    loops = batch.declared.model.loops if hypothesis.objective.name == "rltt" else len(recorded)
    expected = batch.expected_slopes(hypothesis.weights, hypothesis.objective, max(loops, len(recorded)))
    if len(expected) < len(recorded) or len(expected) == 1:
        recorded = recorded.sum(axis=0, keepdims=True)
    recorded = np.pad(recorded, ((len(expected) - len(recorded), 0), (0, 0)))
    size, rounding = float(np.linalg.norm(expected)), batch.slope_rounding(hypothesis.weights)
    if size <= 10 * rounding and np.linalg.norm(recorded) <= 1e3 * rounding:
        return None
    tolerance = max(tolerances.SLOPE, 2 * batch.loss_epsilon) + (rounding / size if size else 0.0)
    return fit_vectors(recorded.ravel(), expected.ravel(), size, tolerance)


def fit_vectors(observed: Floats, expected: Floats, size: float, tolerance: float) -> Fit:
    if not expected.any() or not observed.any():
        residual = float(np.linalg.norm(observed - expected) / size) if size else float(observed.any())
        return Fit(residual, 0.0, 1.0 if observed.any() or expected.any() else 0.0, tolerance)
    scale = float(observed @ expected / (expected @ expected))
    scaled = np.linalg.norm(observed - scale * expected) / max(abs(scale) * size, float(np.linalg.norm(observed)))
    residual = float(np.linalg.norm(observed - expected) / (size or np.linalg.norm(expected)))
    along = abs(scale - 1) * float(np.linalg.norm(expected) / (size or np.linalg.norm(expected)))
    return Fit(residual, scale, float(scaled), tolerance, along)


def normalisers(batch: TrainedBatch) -> Iterator[Hypothesis]:
    """Other weightings of the same token losses."""
    objective, shape = batch.declared.objective, batch.shape
    for name in ("token_mean", "sample_mean", "prompt_mean", "constant", "microbatch_token_mean"):
        weights = batch.weights_of(name, batch.declared.data.dropped_rows_count)
        if name == objective.aggregation or weights is None:
            continue
        if name == "microbatch_token_mean":
            yield Hypothesis(f"`{name}` (the loss normalised per micro-batch)", DIVIDE, weights, objective)
        else:
            yield Hypothesis(f"`{name}`", _DECLARE, weights, objective)
    if len(batch.step.workers) > 1:
        per_worker = (shape.lengths > 0) / mean_of_means_divisor(shape.lengths, batch.ranks)
        yield Hypothesis("a token mean normalised per worker", DIVIDE, per_worker, objective)
    if batch.dropped.size:
        counts = not batch.declared.data.dropped_rows_count
        if (weights := batch.weights_of(objective.aggregation, counts)) is not None:
            name = f"denominators {'that count' if counts else 'without'} the rows that were skipped"
            yield Hypothesis(name, "Declare that with `data.dropped_rows_count`, if it is meant.", weights, objective)
    if objective.kl_beta and batch.weights is not None:
        advice = "Compute the KL term from the log-probabilities that carry the gradient."
        without = replace(objective, kl_beta=0.0)
        yield Hypothesis("beta = 0 (no gradient from the KL term)", advice, batch.weights, without)
    if objective.entropy_coef and batch.weights is not None:
        advice = "Compute the entropy from the logits that carry the gradient."
        without = replace(objective, entropy_coef=0.0)
        yield Hypothesis("entropy_coef = 0 (no gradient from the entropy term)", advice, batch.weights, without)


def _token_losses(declared: Hypothesis) -> Iterator[Hypothesis]:
    """Other token losses under the same weighting. Only slopes can test these."""
    objective = declared.objective
    changes: list[Changes] = [
        *({"name": name} for name in IN_FORCE.get().names(LOSS)),
        *({"ratio_level": level} for level in token_loss.RATIO_LEVELS),
        {"top_entropy_quantile": 1.0},
        {"off_policy_threshold": None},
        *({"kl_estimator": name} for name in token_loss.KL_ESTIMATORS),
        *({"importance": mode} for mode in token_loss.IMPORTANCE_MODES),
        *({"score_centering": name} for name in ("none", "tis", "mis")),
        {"kl_times_ratio": not objective.kl_times_ratio},
        {"client_weighting": not objective.client_weighting},
        {"kl_beta": -(objective.kl_beta or 0.0)},
        *loss_of(objective).wrong_forms(objective),
    ]
    for change in changes:
        changed = replace(objective, **change)
        if changed != objective:
            name = ", ".join(f"{key} {value} (declared: {getattr(objective, key)})" for key, value in change.items())
            if change == {"name": "rltt"}:
                name += ", whose ratio is always 1"
            yield Hypothesis(name, _DECLARE, declared.weights, changed, names_declared=True)


def explain_slopes(batch: TrainedBatch, declared: Hypothesis, fit: Fit) -> tuple[str, str, bool]:
    """For a loss whose slopes are not the declared ones: a cause, advice, and whether a known formula fits."""
    if fit.proportional and fit.scale < 0:
        return *OPPOSITE, True
    numbers = f"the loss's slopes are {fit.scaled_residual:.2g} from the declared objective's"
    numbers += f" (tolerance {fit.tolerance:.2g})"
    if batch.recorded_slopes is not None and not batch.recorded_slopes.any():
        advice = "Look for a zero factor or an empty mask in the loss."
        return "the loss has no slope by any log-probability", advice, True
    reweightings = [other for other in normalisers(batch) if _slopes_fit(batch, other)]
    if batch.replayed is not None:  # slopes have no scale; the gradient has
        reweightings = [other for other in reweightings if fit_gradient(batch, other, 0).exact] or reweightings
    matches = reweightings + [other for other in _token_losses(declared) if _slopes_fit(batch, other)]
    if matches:
        return f"{_names(batch, matches)}; {numbers}", matches[0].advice, True
    if fitted := _fitted_beta(batch, declared, numbers):
        return *fitted, True
    return f"{numbers}, and no known formula reproduces them", _DECLARE, False


def explain_size(batch: TrainedBatch, fit: Fit, formulas: list[str]) -> tuple[str, str]:
    cause = f"the gradient has the right direction and {fit.scale:.3g} times the size: a wrong denominator"
    if known := formulas + _known_factors(batch, fit):
        cause += f" that matches {' or '.join(known)}"
    return f"{cause} (residual {fit.residual:.2g}, tolerance {fit.tolerance:.2g})", DIVIDE


def explain_gradient(
    batch: TrainedBatch, fit: Fit, rank: int, odd: list[str], suspects: tuple[str, str] | None
) -> tuple[str, str]:
    numbers = f"residual {fit.residual:.2g}, tolerance {fit.tolerance:.2g}"
    if batch.replayed is None or not batch.replayed.observed[rank].any():
        cause = f"the gradient is zero, and the declared objective's is not ({numbers})"
        return cause, "Look for a detach or an early zero_grad."
    if fit.proportional and fit.scale < 0:
        return OPPOSITE
    others = [other for other in normalisers(batch) if batch.recorded_slopes is None or _slopes_fit(batch, other, True)]
    fits = [(other, fit_gradient(batch, other, rank)) for other in others]
    exact = [other for other, found in fits if found.exact]
    if fit.proportional:
        return explain_size(batch, fit, [other.name for other in exact])
    if exact:
        return f"{_names(batch, exact)} ({numbers})", exact[0].advice
    if scaled := [(other, found) for other, found in fits if found.proportional and found.scale > 0]:
        matches = [replace(other, name=f"{other.name}, times {found.scale:.3g}") for other, found in scaled]
        return f"{_names(batch, matches)} ({numbers})", matches[0].advice
    tensors = len(set(batch.replayed.tensor_of_column.tolist()))
    where = f"; it is off in {len(odd)} of {tensors} tensors, from {odd[0]} to {odd[-1]}" if odd else ""
    if batch.replayed.tolerance < 2**-9 and tolerances.fits_16_bits(batch.replayed.observed[rank]):
        cause = "the gradient was rounded to 16 bits (bfloat16 or float16), which is not the declared precision"
        return f"{cause} ({numbers})", "Accumulate and reduce gradients in float32."
    if batch.recorded_slopes is not None:
        where += "; the loss's own slopes are right, so the fault lies in the model's forward or backward pass"
    if any(share.dropout_active and share.backward_drew for share in batch.step.shares):
        cause = (
            "the backward pass draws random numbers, as when gradient checkpointing recomputes with new dropout masks"
        )
        return f"{cause} ({numbers})", "Let the recomputation keep the generator's state: `preserve_rng_state=True`."
    if suspects:
        return f"the gradient is not the stock model's ({numbers}){where}; {suspects[0]}", suspects[1]
    return (
        f"the gradient is not the declared objective's ({numbers}), and no known formula reproduces it{where}",
        "Mend any earlier gate first; then look for an undeclared loss term, a detach, or clipping between "
        "micro-batches.",
    )


def _slopes_fit(batch: TrainedBatch, hypothesis: Hypothesis, untestable: bool = False) -> bool:
    try:
        fit = fit_slopes(batch, hypothesis)
    except Unmeasured:
        return False
    return untestable if fit is None else fit.proportional and fit.scale > 0


def _fitted_beta(batch: TrainedBatch, declared: Hypothesis, numbers: str) -> tuple[str, str] | None:
    recorded, beta = batch.recorded_slopes, declared.objective.kl_beta
    if recorded is None or not beta:
        return None
    reward, kl = batch.slopes_by_term(declared.weights, declared.objective)
    terms, observed = np.stack([reward, kl / beta], axis=1), recorded.sum(axis=0)
    if not (np.isfinite(terms).all() and np.isfinite(observed).all()):
        return None
    factors = np.linalg.lstsq(terms, observed)[0]
    if np.linalg.norm(observed - terms @ factors) > 10 * tolerances.SLOPE * np.linalg.norm(observed):
        return None
    if abs(factors[0]) * np.linalg.norm(reward) <= 10 * tolerances.SLOPE * np.linalg.norm(observed):
        return f"the gradient is the KL term's alone; {numbers}", "Look for a detach in the policy loss."
    if factors[0] < 0:
        return OPPOSITE
    return f"the gradient matches beta = {factors[1] / factors[0]:.3g}, and {beta:g} is declared; {numbers}", _DECLARE


def _known_factors(batch: TrainedBatch, fit: Fit) -> list[str]:
    tokens, whole, workers = float(batch.shape.lengths.sum()), batch.rollout_tokens, len(batch.step.workers)
    micro_batches = max(segment.micro_batch for segment in batch.step.segments) + 1
    factors = {
        f"dividing by the whole rollout batch's {whole} tokens, not this update's {tokens:g}": tokens / max(whole, 1),
        f"a sum where a mean over the {workers} workers belongs": workers,
        f"a mean where a sum over the {workers} workers belongs": 1 / workers,
        f"dividing once more by the {micro_batches} micro-batches": 1 / micro_batches,
        f"not dividing by the {micro_batches} micro-batches": micro_batches,
        "no denominator at all": tokens,
    }
    factors = {name: factor for name, factor in factors.items() if factor not in (0, 1)}
    return [name for name, factor in factors.items() if abs(fit.scale / factor - 1) <= fit.tolerance]


def _names(batch: TrainedBatch, matches: list[Hypothesis]) -> str:
    text = f"the gradient matches {' or '.join(match.name for match in matches)}"
    if len(matches) > 1:
        text += " (a tie: this batch cannot tell them apart)"
    if not any(match.names_declared for match in matches):
        objective = batch.declared.objective
        text += f"; declared is `{objective.aggregation}` over the whole batch, with beta = {objective.kl_beta:g}"
    return text
