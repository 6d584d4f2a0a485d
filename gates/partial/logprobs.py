"""logprob-agreement without a witness: the sampler against the trainer, whose kernels differ."""

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.views import Step, Timeline
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.reference.slopes import completion_offsets

# Mean absolute gaps, in nats. Single tokens may be far apart in a healthy run, above all with routed experts.
AGREES = 0.05
DISAGREES = 0.3
ROW_DISAGREES = 1.0  # the median over one response
FEWEST_TOKENS = 8

_ADVICE = "Check that sampler and trainer run the same weights, tokens and temperature."
_Pair = tuple[int, Floats, Floats]  # a sample, and the sampler's and the trainer's values on its kept tokens


def logprob_agreement(case: Case) -> None:
    doubt = ""
    tolerance = AGREES if case.declared.logprob_tolerance is None else case.declared.logprob_tolerance
    limit = DISAGREES if case.declared.logprob_tolerance is None else tolerance
    for timeline, step in case.all_steps():
        pairs = _pairs(timeline, step)
        if not pairs:
            continue
        gaps = np.concatenate([abs(sampler - trainer) for _, sampler, trainer in pairs])
        case.count("tokens", len(gaps))
        case.largest("mean_gap", gaps.mean())
        case.largest("largest_gap", gaps.max())
        case.measured["mean_gap_tolerance"] = tolerance
        _require_aligned(step, pairs, tolerance)
        problem, certain = _disagreement(pairs, float(gaps.mean()), tolerance, limit)
        if certain and step.index not in getattr(case.arm, step.phase).drifting:
            raise Failed(step, problem, _ADVICE)
        if problem and not doubt:
            why = (
                "earlier steps on the same rollout"
                if step.index in getattr(case.arm, step.phase).drifting
                else "a filter or stale weights"
            )
            doubt = (
                f"in update {step.index} {problem}, which a fault may cause, or the engine's rounding with {why}. "
                "If you know this stack's usual gap, give it as --logprob-tolerance"
            )
    if doubt:
        raise Unmeasured(doubt)
    if not case.measured.get("tokens"):
        raise case.unrecorded("logprob-agreement")
    case.held_in_part("sampler and trainer agree, but without a plain forward pass an error that they share is unseen")


def _pairs(timeline: Timeline, step: Step) -> list[_Pair]:
    pairs = []
    for row in step.rows:
        sample = timeline.sample_of(row)
        offsets = completion_offsets(row, sample)
        if sample and offsets and row.logprobs and len(sample.logprobs or []) == len(sample.tokens):
            pairs.append((sample.id, np.array(sample.logprobs)[offsets], np.array(row.logprobs)))
    for number, *sides in pairs:
        for whose, values in zip(("sampler", "trainer"), sides, strict=True):
            if len(bad := values[~np.isfinite(values) | (values > 1e-2)]):
                cause = f"the {whose} gives a kept token of sample {number} the log-probability {bad[0]:g}"
                raise Failed(step, cause, "Look for an overflow, or for logits stored in place of log-probabilities.")
    return [pair for pair in pairs if pair[1].any()]  # zeros stand in where an engine returned nothing


def _require_aligned(step: Step, pairs: list[_Pair], tolerance: float) -> None:
    for way, (here, there) in {"late": (np.s_[:-1], np.s_[1:]), "early": (np.s_[1:], np.s_[:-1])}.items():
        straight = np.concatenate([abs(sampler[there] - trainer[there]) for _, sampler, trainer in pairs])
        shifted = np.concatenate([abs(sampler[here] - trainer[there]) for _, sampler, trainer in pairs])
        if len(shifted) >= FEWEST_TOKENS and straight.mean() > max(tolerance, 5 * shifted.mean()):
            raise Failed(
                step,
                f"the trainer's log-probabilities are the sampler's, one position {way} (mean gap "
                f"{straight.mean():.2g} nats, and {shifted.mean():.2g} once shifted)",
                "Check the shift between logits and targets.",
            )


def _disagreement(pairs: list[_Pair], mean: float, tolerance: float, limit: float) -> tuple[str, bool]:
    """What is amiss, if anything, and whether it is beyond all doubt."""
    if mean <= limit:
        for number, sampler, trainer in pairs:
            gap = float(np.median(abs(sampler - trainer)))
            if len(sampler) >= FEWEST_TOKENS and gap > max(ROW_DISAGREES, limit):
                return f"sampler and trainer differ by {gap:.2g} nats or more on half of sample {number}", True
    if mean <= tolerance:
        return "", False
    return f"sampler and trainer differ by {mean:.2g} nats a token on average (tolerance {tolerance:g})", mean > limit
