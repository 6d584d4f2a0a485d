"""logprob-agreement: the sampler, the trainer and the reference all compute the model's own probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlqual.evidence import Floats, Integers, ReplayedRow, ReplayedSample, Segment, Step, joined
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.phrases import NO_OLD_LOGPROBS
from rlqual.gates.replay.allowance import (
    Allowance,
    Noise,
    far_closer,
    lacking_replay,
    note_trust,
    suspects,
    was_replayed,
    worst,
)
from rlqual.gates.replay.draws import check_sampler, declared_temperature, hidden_prompt_token, replays_of
from rlqual.gates.replay.reference import FROZEN_COPY


class _Seen(NamedTuple):
    """A trained row whose sample the replay scored at the start of its rollout."""

    segment: Segment
    sample: ReplayedSample
    offsets: Integers
    off_policy: bool
    noise: float


def match_a_plain_forward_pass(case: Case) -> None:
    if not was_replayed(case):
        raise lacking_replay(case)
    note_trust(case)
    noise = Noise(case)
    for _, step in case.all_steps():
        case.cover("trained tokens", recorded=sum(len(segment.trained) for segment in step.segments))
        with case.check("trainer"):
            _check_trainer(case, step, noise)
    if not case.mismatches:  # the same code scores all three
        for step in case.continuous.steps:
            with case.check("old"):
                _check_old(case, step, noise)
            with case.check("reference"):
                _check_reference(case, step, noise)
    with case.check("draws"):
        check_sampler(case, noise)
    if not case.measured.get("tokens") and not case.blind_spots:
        raise Unmeasured("no log-probability of the trainer was both recorded and replayed")
    _note_unexercised(case, noise)


def _check_trainer(case: Case, step: Step, noise: Noise) -> None:
    if any(segment.logprobs is None for segment in step.trained_rows):
        raise Unmeasured("the trainer's log-probabilities were not recorded")
    replays = [worker.replayed_updates.get(step.index) for worker in step.workers]
    if not any(replays):
        return
    pairs: list[tuple[Segment, ReplayedRow]] = []
    for segments, replayed in zip(step.segments_by_rank, replays, strict=True):
        if replayed is None or len(replayed.rows) != len(segments):
            raise Unmeasured((replayed and replayed.skipped) or f"the replay missed a part of update {step.index}")
        pairs += [(row, seen) for row, seen in zip(segments, replayed.rows, strict=True) if seen and len(row.trained)]
    if not pairs:
        return
    recorded, plain = joined(segment.logprobs for segment, _ in pairs), joined(seen.logprobs for _, seen in pairs)
    if not np.isfinite(plain).all():
        raise Unmeasured(f"the model's own log-probabilities are not finite in update {step.index}")
    allowance = noise.allowance(replayed.logprob_noise for replayed in filter(None, replays))
    if any(replayed.masks_lost for replayed in filter(None, replays)):
        drawn = [seen for batch in case.continuous.batches for seen in _replayed_samples(case, batch.index)]
        allowance = allowance.with_dropout(case, recorded - plain, drawn)
    untempered = joined(seen.untempered for _, seen in pairs)
    case.count("tokens", len(recorded))
    case.cover("trained tokens", compared=len(recorded))
    if allowance.admits(case, "trainer", recorded - plain) and not far_closer(recorded, untempered, plain):
        gaps = joined(segment.entropies for segment, _ in pairs) - joined(seen.entropies for _, seen in pairs)
        if len(gaps) and not allowance.times(2).covers(gaps):
            cause = f"the entropies by which the trainer masks tokens are {_off(gaps, allowance.times(2))}"
            raise Failed(step, cause, "Take them of the distribution that the log-probabilities are from.")
        return

    fitted = next((replayed.temperature for replayed in replays if replayed and replayed.temperature), None)
    if allowance.covers(recorded - untempered):
        fitted = 1.0
    cause, advice, topic = _explain_trainer(case, step, pairs, allowance, fitted)
    off = _off(recorded - plain, allowance)
    failure = Failed(step, f"the trainer's log-probabilities are {off}; {cause}", advice, topic)
    raise case.unless_left_out(failure, "sampling.temperature") if fitted and step.index > 1 else failure


def _explain_trainer(
    case: Case, step: Step, pairs: list[tuple[Segment, ReplayedRow]], allowance: Allowance, fitted: float | None
) -> tuple[str, str, str]:
    if any(share.dropout_active for share in step.shares) and not case.declared.model.dropout:
        return "they are not repeatable, as dropout is active", "Score in eval mode, or set every dropout to 0.", ""
    if fitted:
        cause = f"they match temperature {fitted:.3g}, and {declared_temperature(case)}"
        return cause, "Divide the trainer's logits by the sampling temperature.", ""
    recorded = joined(segment.logprobs for segment, _ in pairs)
    unrenormalised = joined(seen.unrenormalised for _, seen in pairs)
    if len(unrenormalised) == len(recorded) and allowance.covers(recorded - unrenormalised):
        advice = "Subtract the logsumexp over the recorded support from every log-probability."
        return "they are not renormalised over the sampler's support", advice, ""
    off = [segment for segment, seen in pairs if not allowance.covers(joined([segment.logprobs]) - seen.logprobs)]
    if off and all(segment.packed_after for segment in off):
        advice = "Keep packed samples from attending to each other, and start the positions of each at 0."
        return f"the gap is confined to samples packed after another ({len(off)} of {len(pairs)})", advice, "packing"
    if off and all(segment.column for segment in off) and not all(segment.column for segment, _ in pairs):
        advice = "Pass the attention mask to the training forward, and position ids that skip the left padding."
        return f"the gap is confined to padded rows ({len(off)} of {len(pairs)})", advice, "padding"
    replays = filter(None, (worker.replayed_updates.get(step.index) for worker in step.workers))
    if hidden := hidden_prompt_token(replayed.hidden_token for replayed in replays):
        return *hidden, "attention"
    if patched := suspects(case):
        return *patched, "model"
    advice = "Check the shift between logits and targets, the attention mask, the positions and the precision."
    return f"{len(off) or len(pairs)} of {len(pairs)} rows are off, and no known fault fits", advice, ""


def _seen_rows(case: Case, step: Step) -> list[_Seen]:
    timeline, found = case.continuous, []
    for batch in timeline.batches_of(step):
        replayed = {seen.sample: (seen, one.noise) for one in replays_of(case, batch) for seen in one.samples}
        for segment in step.trained_rows:
            is_seen = segment.rollout == batch.index and segment.sample in replayed
            if is_seen and (offsets := segment.offsets_in(timeline.sample_of(segment))) is not None:
                seen, noise = replayed[segment.sample]
                found.append(_Seen(segment, seen, offsets, batch.after_update < step.index - 1, noise))
    return found


def _check_old(case: Case, step: Step, noise: Noise) -> None:
    objective = case.declared.objective
    if objective.score_centering and case.declared.sampling.filtered:
        return  # renormalised over a support of their own, and that loss does not read them
    reads_old = objective.name in ("grpo", "cispo", "sapo", "vespo", "gmpo") and not objective.score_centering
    reads_old |= objective.importance != "none" or objective.kl_times_ratio
    seen = _seen_rows(case, step)
    rows = [one for one in seen if one.segment.old_logprobs is not None or (one.off_policy and reads_old)]
    old = [one.segment.logprobs if one.segment.old_logprobs is None else one.segment.old_logprobs for one in rows]
    if any(values is None for values in old):
        raise Unmeasured("the trainer's log-probabilities were not recorded")
    if case.declared.omits("old_logprobs=") and any(one.segment.old_logprobs is None for one in rows):
        raise Unmeasured(NO_OLD_LOGPROBS, "old_logprobs=")
    gaps = [one.sample.as_trained[one.offsets] - joined([values]) for one, values in zip(rows, old, strict=True)]
    if found := _disagreement(case, "old", rows, gaps, noise):
        segment, off = found
        is_current = segment.old_logprobs is None or np.array_equal(segment.old_logprobs, joined([segment.logprobs]))
        current = "; they are the current ones" if is_current else ""
        raise Failed(
            step,
            f"the old log-probabilities of sample {segment.sample} are {off} under the weights at the start of its "
            f"rollout batch{current}",
            "Compute them once, before the rollout batch's first update, and keep them for the ratio.",
        )


def _check_reference(case: Case, step: Step, noise: Noise) -> None:
    objective = case.declared.objective
    if objective.kl_beta and any(segment.ref_logprobs is None for segment in step.trained_rows):
        raise Unmeasured("the KL reference's log-probabilities were not recorded", "ref_logprobs=")
    rows = [one for one in _seen_rows(case, step) if one.segment.ref_logprobs is not None]
    if objective.reference_sync_every and step.index > objective.reference_sync_every:
        return  # from here on its weights are compared
    if rows and objective.moving_reference and not objective.reference_sync_every:
        raise Unmeasured("the KL reference follows the policy by design, and there is nothing to compare it with")
    if any(one.sample.initial is None for one in rows):
        raise Unmeasured("the initial weights were not kept, to compare the KL reference with", "objective.kl_beta")
    gaps = [joined([one.sample.initial])[one.offsets] - joined([one.segment.ref_logprobs]) for one in rows]
    if found := _disagreement(case, "reference", rows, gaps, noise):
        segment, off = found
        reference, allowance = joined([segment.ref_logprobs]), noise.allowance([])
        follows = segment.logprobs is not None and allowance.covers(reference - segment.logprobs)
        cause = f"the reference's log-probabilities of sample {segment.sample} are {off} under the initial weights"
        raise Failed(step, cause + ("; they follow the policy" if follows else ""), FROZEN_COPY)


def _disagreement(
    case: Case, whose: str, rows: list[_Seen], gaps: Sequence[Floats], noise: Noise
) -> tuple[Segment, str] | None:
    """The row that is furthest off, and by how much, unless all agree."""
    if not rows:
        return None
    allowance = noise.allowance(one.noise for one in rows)
    replayed = [seen for one in {s.segment.rollout for s in rows} for seen in _replayed_samples(case, one)]
    allowance = allowance.with_dropout(case, joined(gaps), replayed)
    case.count(f"{whose}_tokens", len(joined(gaps)))
    if allowance.admits(case, whose, joined(gaps)):
        return None
    return rows[int(np.argmax([worst(gap) for gap in gaps]))].segment, _off(joined(gaps), allowance)


def _replayed_samples(case: Case, rollout: int) -> list[ReplayedSample]:
    batch = case.continuous.batch(rollout)
    return [seen for replayed in (replays_of(case, batch) if batch else []) for seen in replayed.samples]


def _note_unexercised(case: Case, noise: Noise) -> None:
    if all(segment.ref_logprobs is None for step in case.continuous.steps for segment in step.trained_rows):
        case.did_not_arise("a KL reference")
    if case.declared.sampling.temperature == 1:
        case.did_not_arise("a temperature other than 1")
    seen = [one for batch in case.continuous.batches for one in _replayed_samples(case, batch.index)]
    seen = [one for one in seen if one.initial is not None]
    if seen and noise.allowance([]).covers(joined(s.as_trained for s in seen) - joined(s.initial for s in seen)):
        case.did_not_arise("telling stale or initial log-probabilities from current ones: they moved too little")


def _off(gaps: Floats, allowance: Allowance) -> str:
    return f"{allowance.describe(gaps)} from a plain forward pass"
