"""The part of logprob-agreement that judges the sampler: against the trainer, against the replay, and by its draws."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rlqual.evidence import Batch, Floats, ReplayedRollout, ReplayedSample, Step, Timeline, Trajectory, joined
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.phrases import FROM_LENGTHS
from rlqual.gates.replay.allowance import (
    FEWEST_TOKENS,
    Allowance,
    Noise,
    dropout_effect,
    far_closer,
    lacking_replay,
    suspects,
    was_replayed,
)
from rlqual.reference.filters import jointly_inside
from rlqual.reference.tolerances import USELESS_NATS

# Mean absolute gaps, in nats. Single tokens may be far apart in a healthy run, above all with routed experts.
AGREES = 0.05
DISAGREES = 0.3
ROW_DISAGREES = 1.0  # the median over one response
_SHORTEST_SERIES = 8  # tokens, for a median or a shift to tell anything
FILTERS = ("sampling.top_k", "sampling.top_p")
SAME_POLICY = "Check that sampler and trainer run the same weights, tokens, positions and temperature."
UNFAIR_DRAWS = 6.0  # standard deviations; fair draws go beyond it less than once in ten million runs
HIDDEN_FILTER = math.log(1e-8)

_DEFAULTS = (
    "Look for a default of the library or of the model's generation_config that overrides the declared sampling."
)


class _Pair(NamedTuple):
    """One response's log-probabilities, on the tokens that the loss keeps."""

    sample: int
    sampler: Floats
    trainer: Floats

    def gaps(self, case: Case) -> Floats:
        """Less what a filter explains: it raises the sampler's values, within a bound."""
        gaps, sampling = joined([self.sampler]) - self.trainer, case.declared.sampling
        if not sampling.filtered or case.declared.objective.score_centering or case.declared.objective.renormalised:
            return gaps
        is_unbounded = sampling.top_k or sampling.min_p or sampling.suppressed_tokens
        return gaps - np.clip(gaps, 0, np.inf if is_unbounded else -np.log(sampling.top_p))


def _on_policy_pairs(timeline: Timeline, step: Step) -> Iterator[_Pair]:
    fresh = {batch.index for batch in timeline.batches_of(step) if batch.shares[0].policy_version == step.index - 1}
    for segment in step.trained_rows:
        sample = timeline.sample_of(segment)
        if segment.rollout not in fresh or sample is None or sample.logprobs is None or segment.logprobs is None:
            continue
        if (offsets := segment.offsets_in(sample)) is not None:
            yield _Pair(sample.id, sample.logprobs[offsets], segment.logprobs)


def within_fixed_limits(case: Case) -> None:
    """For a run without a replay, whose measured noise would set tighter ones."""
    if was_replayed(case):
        return
    compared = False
    for timeline, step in case.all_steps():
        # Zeros stand in where an engine returned nothing.
        if pairs := [pair for pair in _on_policy_pairs(timeline, step) if pair.sampler.any()]:
            compared = True
            with case.check("on-policy"):
                _require_logprobs(step, pairs)
                _check_step(case, step, pairs)
    if not compared:
        raise lacking_replay(case, "logprobs")
    if not case.blind_spots:
        case.held_in_part()


def _require_logprobs(step: Step, pairs: list[_Pair]) -> None:
    for pair in pairs:
        for whose, values in (("sampler", pair.sampler), ("trainer", pair.trainer)):
            if len(bad := values[~np.isfinite(values) | (values > 1e-2)]):
                cause = f"the {whose} gives a kept token of sample {pair.sample} the log-probability {bad[0]:g}"
                raise Failed(step, cause, "Look for an overflow, or for logits stored in place of log-probabilities.")


def _check_step(case: Case, step: Step, pairs: list[_Pair]) -> None:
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
        if not certain and len(own) >= _SHORTEST_SERIES and np.median(own) > max(ROW_DISAGREES, limit):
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
    raise Unmeasured(reason, "training.replay")


def _require_aligned(step: Step, pairs: list[_Pair], tolerance: float) -> None:
    for way, (here, there) in {"late": (np.s_[:-1], np.s_[1:]), "early": (np.s_[1:], np.s_[:-1])}.items():
        straight = np.concatenate([abs(sampler[there] - trainer[there]) for _, sampler, trainer in pairs])
        shifted = np.concatenate([abs(sampler[here] - trainer[there]) for _, sampler, trainer in pairs])
        if len(shifted) >= _SHORTEST_SERIES and straight.mean() > max(tolerance, 5 * shifted.mean()):
            raise Failed(
                step,
                f"the trainer's log-probabilities are the sampler's, one position {way} (mean gap "
                f"{straight.mean():.2g} nats, and {shifted.mean():.2g} once shifted)",
                "Check the shift between logits and targets.",
            )


def replays_of(case: Case, batch: Batch) -> list[ReplayedRollout]:
    workers = case.arm.continuous.workers if batch.phase == "continuous" else []
    return [worker.replayed_rollouts[batch.index] for worker in workers if batch.index in worker.replayed_rollouts]


def check_sampler(case: Case, noise: Noise) -> None:
    for _, batch in case.all_batches():
        case.cover("sampled tokens", recorded=sum(len(sample.sampled) for sample in batch.samples))
        if any(sample.logprobs is None for sample in batch.samples):
            case.could_not_look("the sampler's log-probabilities were not recorded", "logprobs=")
    if filters := case.declared.sampling.other_filters:
        raise Unmeasured(f"there is no reference for a sampler with {' and '.join(filters)}")
    drawn: list[ReplayedSample] = []
    earlier = len(case.mismatches)
    for batch in case.continuous.batches:
        with case.check("sampler"):
            pairs = as_sampled(case, batch)
            drawn += [seen for _, seen in pairs]
            _check_batch(case, batch, pairs, noise.of_sampler(replays_of(case, batch)))
    filtered = any(spot.needs in FILTERS for spot in case.blind_spots.values())
    if len(case.mismatches) == earlier and not filtered:  # other probabilities make other draws
        _check_draws(case, drawn)
    for timeline, step in case.all_steps():
        with case.check("on-policy"):
            if not (
                case.mismatches or case.declared.sampling.raw_logprobs
            ):  # a side that differs from the replay differs from the other side too
                _check_on_policy(case, timeline, step, noise, drawn)


def as_sampled(case: Case, batch: Batch) -> list[tuple[Trajectory, ReplayedSample]]:
    """The samples that the replay scored, under the very weights that they claim to be drawn with."""
    replays = replays_of(case, batch)
    if len(replays) < len(batch.shares) and (replays or batch.index == case.continuous.batches[0].index):
        raise Unmeasured(f"the replay missed rollout {batch.index}")
    samples, pairs = {sample.id: sample for sample in batch.samples}, []
    for share, replayed in zip(batch.shares, replays, strict=False):
        found = replayed.samples if share.policy_version == share.after_update else replayed.lagged
        if found is None:
            raise Unmeasured(f"the older weights that drew rollout {batch.index} were not kept", "sampling.lag")
        pairs += [(samples[seen.sample], seen) for seen in found]
    return pairs


def _check_batch(
    case: Case, batch: Batch, pairs: list[tuple[Trajectory, ReplayedSample]], allowance: Allowance
) -> None:
    sampling = case.declared.sampling
    for sample, seen in pairs:
        if not seen.in_support.all():
            if case.declared.model.dropout:
                dropout_effect([seen])
            raise Failed(
                batch,
                f"token {seen.in_support.argmin()} of sample {sample.id} lies outside what the declared filter "
                f"(top_k {sampling.top_k}, top_p {sampling.top_p}) keeps of this model's distribution",
                "Check the sampler's filter, prompt and weights; temperature comes first, then top-k, then top-p.",
            )
    samples = [seen for sample, seen in pairs if sample.logprobs is not None]
    if not samples:
        return
    recorded = joined(sample.logprobs for sample, _ in pairs)
    gaps = sampler_gaps(case, pairs)
    allowance = allowance.with_dropout(case, gaps, samples)
    case.cover("sampled tokens", compared=len(gaps))
    within = allowance.admits(case, "sampler", gaps)
    if within and (sampling.filtered or sampling.raw_logprobs or not _has_rival(case, batch, samples, recorded)):
        return
    cause, advice, *keys = _explain(case, batch, samples, recorded, allowance)
    off = f"the sampler's log-probabilities are {allowance.describe(gaps)} from a plain forward pass"
    raise case.unless_left_out(Failed(batch, f"{off}; {cause}", advice), *keys)


def sampler_gaps(case: Case, pairs: list[tuple[Trajectory, ReplayedSample]]) -> Floats:
    """How far the sampler's log-probabilities, where it gave any, lie outside what the replay allows."""
    samples = [seen for sample, seen in pairs if sample.logprobs is not None]
    recorded = joined(sample.logprobs for sample, _ in pairs)
    if case.declared.sampling.raw_logprobs:
        return recorded - joined(seen.untempered for seen in samples)
    if case.declared.sampling.logprobs_before_filter:
        return recorded - joined(seen.logprobs for seen in samples)
    low, high = joined(seen.filtered_low for seen in samples), joined(seen.filtered_high for seen in samples)
    return np.asarray(recorded - np.clip(recorded, low, high))


def _has_rival(case: Case, batch: Batch, samples: list[ReplayedSample], recorded: Floats) -> bool:
    """Whether a known fault fits far better than the declaration, though a wide allowance covers both."""
    if len(recorded) >= FEWEST_TOKENS and any(replayed.temperature for replayed in replays_of(case, batch)):
        return True
    rivals = joined(seen.untempered for seen in samples), joined(seen.initial for seen in samples)
    declared = joined(seen.logprobs for seen in samples)
    return any(len(rival) == len(recorded) and far_closer(recorded, rival, declared) for rival in rivals)


def _explain(
    case: Case, batch: Batch, samples: list[ReplayedSample], recorded: Floats, allowance: Allowance
) -> tuple[str, ...]:
    """A cause, advice, and the keys that would make this right."""
    declared, sampling = case.declared, case.declared.sampling
    unfiltered = joined(seen.logprobs for seen in samples)
    calls = [call for share in batch.shares if share.sampler for call in share.sampler.calls]
    used = [call.settings.get("sampling.temperature") for call in calls]
    used += [replayed.temperature for replayed in replays_of(case, batch)]
    if other := next((value for value in used if isinstance(value, float) and value != sampling.temperature), None):
        cause = f"they match temperature {other:.3g}, and {declared_temperature(case)}"
        advice = "Divide the logits by the temperature before the log-softmax." if other == 1 else _DEFAULTS
        return (cause, advice, "sampling.temperature") if batch.after_update else (cause, advice)
    if not declared.model.dropout and any(s.dropout_active for step in case.continuous.steps for s in step.shares):
        return "dropout is active in this model, and is not declared", "Generate in eval mode."
    if sampling.filtered and allowance.covers(recorded - unfiltered):
        return "they were taken before the filter", "Record them after top-k and top-p, renormalised."
    untempered, initial = joined(seen.untempered for seen in samples), joined(seen.initial for seen in samples)
    stale = len(initial) == len(recorded) and allowance.covers(recorded - initial)
    if allowance.covers(recorded - untempered) and not (stale and far_closer(recorded, initial, untempered)):
        return "they match temperature 1", "Divide the logits by the temperature before the log-softmax."
    if stale:
        return "they match the initial model", "Check that the sampler gets the trained weights and adapter."
    replays = replays_of(case, batch)
    if hidden := hidden_prompt_token(replayed.hidden_token for replayed in replays):
        return hidden
    if named := next((replayed.filter for replayed in replays if replayed.filter), ""):
        return f"they match a sampler with the filter {named}, which is not declared", _DEFAULTS, *_unread_filters(case)
    if "trainer" not in case.mismatches and _went_stale(case, batch):
        cause = "they were right until the weights moved, and the sampler has the new ones, so it reuses what it "
        return f"{cause}computed with the old: a stale prefix cache", "Reset the KV or prefix cache after each sync."
    if "trainer" in case.mismatches and (patched := suspects(case)):
        return patched  # the trainer's are off too
    # A filter divides by the mass that it keeps, which is at most 1 and holds the token and all likelier ones.
    own = joined(seen.filtered_low for seen in samples)
    least_kept = np.minimum(joined(seen.ranks for seen in samples) + np.exp(own) / 2, 1)
    if allowance.covers(recorded - np.clip(recorded, own, own - np.log(least_kept))):
        return "all are too high, as under a narrower top-k or top-p filter", _DEFAULTS, *_unread_filters(case)
    unknown = "they fit no known fault", "Check the sampler's temperature, cache, positions and attention mask."
    return suspects(case) or unknown


def hidden_prompt_token(tokens: Iterable[int | None]) -> tuple[str, str] | None:
    token = next((token for token in tokens if token is not None), None)
    return (
        None
        if token is None
        else (f"they match an attention mask that hides the prompt's token id {token}", FROM_LENGTHS)
    )


def _went_stale(case: Case, batch: Batch) -> bool:
    earlier = [
        own for own in case.continuous.batches if own.after_update < batch.after_update and replays_of(case, own)
    ]
    steps, sampler = {step.index: step for step in case.continuous.steps}, batch.shares[0].sampler
    state = steps[batch.after_update].shares[0].state if batch.after_update in steps else None
    due = state.weights | batch.shares[0].cast if state else {}
    return bool(earlier and due and sampler and sampler.fingerprints.items() >= due.items())


def declared_temperature(case: Case) -> str:
    temperature = case.declared.sampling.temperature
    inferred = "sampling.temperature" in case.declared.inferred
    return f"the loop began at {temperature:g} elsewhere" if inferred else f"{temperature:g} is declared"


def _unread_filters(case: Case) -> list[str]:
    return [key for key in FILTERS if key not in case.declared.inferred]


def _check_draws(case: Case, samples: list[ReplayedSample]) -> None:
    """Right log-probabilities do not show that the tokens were drawn by them; their ranks do."""
    ranks, place = joined(seen.ranks for seen in samples), Place("continuous", 1)
    if not len(ranks) or not np.isfinite(ranks).all():
        raise Unmeasured("it could not be tested whether tokens are drawn as often as their probabilities say")
    inside = jointly_inside([seen.inside for seen in samples])
    if inside and min(inside.values()) < HIDDEN_FILTER:
        narrowest = min(inside, key=lambda name: inside[name])
        cause = (
            f"the sampler draws as if with {narrowest}, which is not declared: all {len(ranks)} tokens lie inside "
            f"it, at a chance of 1e{inside[narrowest] / math.log(10):.0f}"
        )
        raise case.unless_left_out(Failed(place, cause, _DEFAULTS, "draws"), *_unread_filters(case), fits=False)
    # A filter's edge may lie anywhere within the bounds, and the ranks shift with it. So they do with dropout.
    shift = -np.expm1(joined(seen.filtered_low for seen in samples) - joined(s.filtered_high for s in samples)).mean()
    shift += min(dropout_effect(samples).mean(), 0.1) if case.declared.model.dropout else 0.0
    score = max(0.0, abs(ranks.mean() - 0.5) - shift) * math.sqrt(12 * len(ranks))
    if not case.within("draw_bias", score, "draw_bias_limit", UNFAIR_DRAWS):
        likelier = ranks.mean() < 0.5
        cause = (
            f"the sampler draws {'likelier' if likelier else 'rarer'} tokens than the declared temperature and filter "
            f"give ({score:.1f} standard deviations over {len(ranks)} tokens)"
        )
        tail_is_cut = likelier and len(ranks) * np.log(ranks.max()) < HIDDEN_FILTER / 2
        keys = _unread_filters(case) if tail_is_cut else []
        raise case.unless_left_out(Failed(place, cause, _DEFAULTS, "draws"), *keys, fits=False)


def _check_on_policy(case: Case, timeline: Timeline, step: Step, noise: Noise, drawn: list[ReplayedSample]) -> None:
    """Where there was no replay, sampler and trainer must still agree with each other."""
    declared = case.declared
    gaps = joined(pair.gaps(case) for pair in _on_policy_pairs(timeline, step))
    if not len(gaps):
        return
    allowance = noise.widest.with_dropout(case, gaps / 2, drawn).times(2)
    if declared.model.dropout:  # a new adapter's dropout matters more with every update
        last = max(batch.after_update for batch in case.continuous.batches if replays_of(case, batch))
        allowance = allowance.times(max(1.0, (step.index - 1) / max(1, last)))
    case.count("on_policy_tokens", len(gaps))
    if not allowance.covers(gaps):
        cause = f"sampler and trainer differ by {allowance.describe(gaps)}"
        failure = Failed(step, cause, SAME_POLICY)
        keys = _unread_filters(case) if allowance.covers(np.minimum(gaps, 0)) else []
        raise case.unless_left_out(failure, *keys, fits=any(spot.needs in keys for spot in case.blind_spots.values()))
    if abs(gaps).max() > USELESS_NATS:
        raise Unmeasured(f"sampler and trainer differ by {allowance.describe(gaps)}, which noise alone might explain")
