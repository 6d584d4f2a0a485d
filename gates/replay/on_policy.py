"""The part of logprob-agreement that compares sampler and trainer with each other, on the tokens of one policy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlqual.evidence.arrays import Floats, joined
from rlqual.evidence.views import Step, Timeline
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.replay.allowance import WITNESS

# Mean absolute gaps, in nats. Single tokens may be far apart in a healthy run, above all with routed experts.
AGREES = 0.05
DISAGREES = 0.3
ROW_DISAGREES = 1.0  # the median over one response
FEWEST_TOKENS = 8
FILTERS = ("sampling.top_k", "sampling.top_p")
SAME_POLICY = "Check that sampler and trainer run the same weights, tokens, positions and temperature."


class Pair(NamedTuple):
    """One response's log-probabilities, on the tokens that the loss keeps."""

    sample: int
    sampler: Floats
    trainer: Floats

    def gaps(self, case: Case) -> Floats:
        """Less what a filter explains: it raises the sampler's values, within a bound."""
        gaps, sampling = joined([self.sampler]) - self.trainer, case.declared.sampling
        if not sampling.filtered or case.declared.objective.score_centering:
            return gaps
        return gaps - np.clip(gaps, 0, np.inf if sampling.top_k else -np.log(sampling.top_p))


def on_policy_pairs(timeline: Timeline, step: Step) -> Iterator[Pair]:
    batches = filter(None, map(timeline.batch, {segment.rollout for segment in step.segments}))
    fresh = {batch.index for batch in batches if batch.shares[0].policy_version == step.index - 1}
    for segment in step.segments:
        sample = timeline.sample_of(segment)
        if segment.rollout not in fresh or sample is None or sample.logprobs is None or segment.logprobs is None:
            continue
        if len(segment.trained) and (offsets := segment.offsets_in(sample)) is not None:
            yield Pair(sample.id, sample.logprobs[offsets], segment.logprobs)


def within_fixed_limits(case: Case) -> None:
    """For a run without a witness, whose measured noise would set tighter ones."""
    if WITNESS.met(case):
        return
    compared = False
    for timeline, step in case.all_steps():
        # Zeros stand in where an engine returned nothing.
        if pairs := [pair for pair in on_policy_pairs(timeline, step) if pair.sampler.any()]:
            compared = True
            with case.check("on-policy"):
                _require_logprobs(step, pairs)
                _check_step(case, step, pairs)
    if not compared:
        raise case.lacks("logprobs", WITNESS.lack, WITNESS.keyword)
    if not case.blind_spots:
        case.held_in_part()


def _require_logprobs(step: Step, pairs: list[Pair]) -> None:
    for pair in pairs:
        for whose, values in (("sampler", pair.sampler), ("trainer", pair.trainer)):
            if len(bad := values[~np.isfinite(values) | (values > 1e-2)]):
                cause = f"the {whose} gives a kept token of sample {pair.sample} the log-probability {bad[0]:g}"
                raise Failed(step, cause, "Look for an overflow, or for logits stored in place of log-probabilities.")


def _check_step(case: Case, step: Step, pairs: list[Pair]) -> None:
    declared = case.declared
    tolerance, limit = declared.logprob_tolerance or AGREES, declared.logprob_tolerance or DISAGREES
    by_row = [abs(pair.gaps(case)) for pair in pairs]
    gaps = np.concatenate(by_row)
    case.count("tokens", len(gaps))
    case.largest("largest_gap", gaps.max())
    agree = case.within("mean_gap", gaps.mean(), "mean_gap_tolerance", tolerance)
    _require_aligned(step, pairs, tolerance)

    problem = f"sampler and trainer differ by {gaps.mean():.2g} nats a token on average (tolerance {tolerance:g})"
    certain = gaps.mean() > limit
    for pair, own in zip(pairs, by_row, strict=True):
        if not certain and len(own) >= FEWEST_TOKENS and np.median(own) > max(ROW_DISAGREES, limit):
            problem = f"sampler and trainer differ by {np.median(own):.2g} nats or more on half of sample {pair.sample}"
            certain = True
    if agree and not certain:
        return
    if step.index in getattr(case.arm, step.phase).drifting:
        excuse = "earlier steps on the same rollout"
    elif declared.model.dropout or declared.sampling.other_filters:
        excuse = "dropout or the sampler's penalties"
    elif certain:
        raise case.unless_left_out(Failed(step, problem, SAME_POLICY), *FILTERS)
    else:
        excuse = "a filter or stale weights"
    remedy = declared.unsaved.get("noise", "A replay would measure this stack's usual gap")
    reason = f"in update {step.index} {problem}, which a fault may cause, or rounding with {excuse}. {remedy}"
    raise Unmeasured(reason, WITNESS.keyword)


def _require_aligned(step: Step, pairs: list[Pair], tolerance: float) -> None:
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
