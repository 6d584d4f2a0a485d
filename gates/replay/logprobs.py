"""logprob-agreement: the sampler, the trainer and the reference all compute the model's own probabilities."""

import math
from collections.abc import Iterator

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.records import Sample
from rlqual.evidence.views import Batch, Step
from rlqual.evidence.witnessed import WitnessedRow, WitnessedSample
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import forward_dtype
from rlqual.gates.replay.draws import SAMPLING_DEFAULTS, check_draws
from rlqual.reference.slopes import completion_offsets
from rlqual.reference.tolerances import logprob_tolerance

USELESS_TOLERANCE = 3.0  # nats

_FROZEN_COPY = "Keep a frozen copy of the initial model, and score it as the policy is scored."


def logprob_agreement(case: Case) -> None:
    timeline, workers = case.continuous, case.arm.continuous.workers
    noises = [seen.noise for worker in workers for seen in worker.witnessed_rollouts.values()]
    noises += [seen.logprob_noise for worker in workers for seen in worker.witnessed_updates.values()]
    finite = [noise for noise in noises if math.isfinite(noise)]
    if not finite:
        raise Unmeasured("the witness did not run the model; it needs the live model, and training.replay on")
    dtype = forward_dtype(next(iter(timeline.steps), None), case.declared)
    tolerance = logprob_tolerance(dtype, max(finite))
    case.measured.update(dtype=dtype, noise=max(finite), tolerance=tolerance)

    for update in range(1, case.declared.updates + 1):
        for batch in timeline.batches:
            if batch.after_update == update - 1:
                _check_sampler(case, batch, tolerance)
        for step in timeline.steps:
            if step.index == update:
                _check_trainer(case, step, tolerance)
                _check_constants(case, step, tolerance)
    if not case.declared.objective.moving_reference:
        _check_reference_stands_still(case)
    check_draws(case, [seen for batch in timeline.batches for _, seen in _fresh_samples(case, batch)])
    _note_drift(case, tolerance)
    _check_on_policy(case, 2 * tolerance)
    if len(finite) < len(noises) or tolerance > USELESS_TOLERANCE:
        raise Unmeasured("rounding alone moves this model's log-probabilities too far to judge them; try float32")
    if "trainer_gap" not in case.measured:
        raise Unmeasured("no log-probability of the trainer was both recorded and witnessed")
    if "sampler_gap" not in case.measured:
        case.did_not_arise("the sampler's log-probabilities: none was recorded, or its filter has no reference")
    if "reference_gap" not in case.measured:
        case.did_not_arise("a KL reference's log-probabilities")
    if case.declared.sampling.temperature == 1:
        case.did_not_arise("a temperature other than 1")


def _witnessed_samples(case: Case, batch: Batch) -> Iterator[tuple[Sample, WitnessedSample]]:
    samples = {sample.id: sample for sample in batch.samples}
    for worker in case.arm.continuous.workers:
        if witnessed := worker.witnessed_rollouts.get(batch.index):
            yield from ((samples[seen.sample], seen) for seen in witnessed.samples)


def _fresh_samples(case: Case, batch: Batch) -> list[tuple[Sample, WitnessedSample]]:
    """Those that the witness scored with the very weights and filter that they claim to be drawn with."""
    fresh = all(share.policy_version == share.after_update for share in batch.shares)
    comparable = fresh and not case.declared.model.dropout and not case.declared.sampling.other_filters
    return list(_witnessed_samples(case, batch)) if comparable else []


def _check_sampler(case: Case, batch: Batch, tolerance: float) -> None:
    pairs = _fresh_samples(case, batch)
    sampling = case.declared.sampling
    for sample, seen in pairs:
        if not all(seen.in_support):
            raise Failed(
                batch,
                f"token {seen.in_support.index(False)} of sample {sample.id} lies outside what the declared filter "
                f"(top_k {sampling.top_k}, top_p {sampling.top_p}) keeps of this model's distribution",
                "Check the sampler's filter, prompt and weights; temperature comes first, then top-k, then top-p.",
            )
    pairs = [(sample, seen) for sample, seen in pairs if sample.logprobs is not None]
    if not pairs:
        return
    recorded = _joined([sample.logprobs for sample, _ in pairs])
    low, high = _joined([seen.filtered_low for _, seen in pairs]), _joined([seen.filtered_high for _, seen in pairs])
    gap = _worst(recorded - np.clip(recorded, low, high))
    case.largest("sampler_gap", gap)
    untempered = _joined([seen.untempered for _, seen in pairs])
    if gap <= tolerance and (sampling.filtered or not _far_closer(recorded, untempered, low)):
        return
    cause, advice = "they fit no known fault", "Check the sampler's temperature, cache, positions and attention mask."
    used = [share.sampler.settings.get("sampling.temperature") for share in batch.shares if share.sampler]
    if other := next((value for value in used if value not in (None, sampling.temperature)), None):
        cause, advice = f"it ran at temperature {other}, and {sampling.temperature:g} is declared", SAMPLING_DEFAULTS
    elif any(share.dropout_active for step in case.continuous.steps for share in step.shares):
        cause, advice = "dropout is active in this model, and is not declared", "Generate in eval mode."
    elif sampling.filtered and _worst(recorded - _joined([seen.logprobs for _, seen in pairs])) <= tolerance:
        cause, advice = "they were taken before the filter", "Record them after top-k and top-p, renormalised."
    elif _worst(recorded - untempered) <= tolerance:
        cause, advice = "they match temperature 1", "Divide the logits by the temperature before the log-softmax."
    elif (
        all(seen.initial for _, seen in pairs)
        and _worst(recorded - _joined([s.initial for _, s in pairs])) <= tolerance
    ):
        cause, advice = "they match the initial model", "Check that the sampler gets the trained weights and adapter."
    raise Failed(batch, f"the sampler's log-probabilities are {_off(gap, tolerance)}; {cause}", advice)


def _check_trainer(case: Case, step: Step, tolerance: float) -> None:
    pairs = [
        (row, seen)
        for worker, share in zip(step.workers, step.shares, strict=True)
        if (witnessed := worker.witnessed_updates.get(step.index)) and witnessed.rows
        for row, seen in zip(share.rows, witnessed.rows, strict=True)
        if row.logprobs
    ]
    if not pairs:
        return
    seen_rows: list[WitnessedRow] = [seen for _, seen in pairs]
    recorded, plain = _joined([row.logprobs for row, _ in pairs]), _joined([seen.logprobs for seen in seen_rows])
    if not np.isfinite(plain).all():
        raise Unmeasured(f"the model's own log-probabilities are not finite in update {step.index}")
    untempered, gap = _joined([seen.untempered for seen in seen_rows]), _worst(recorded - plain)
    case.largest("trainer_gap", gap)
    case.count("tokens", len(recorded))
    if gap <= tolerance and not _far_closer(recorded, untempered, plain):
        return

    off = [row for row, seen in pairs if not _worst(np.subtract(row.logprobs or [], seen.logprobs)) <= tolerance]
    topic = ""
    if any(share.dropout_active for share in step.shares) and not case.declared.model.dropout:
        cause, advice = (
            "they are not repeatable, as dropout is active",
            "Score in eval mode, or set every dropout to 0.",
        )
    elif _worst(recorded - untempered) <= tolerance:
        cause = f"they match temperature 1, and {case.declared.sampling.temperature:g} is declared"
        advice = "Divide the trainer's logits by the sampling temperature."
    elif (
        all(s.unrenormalised for s in seen_rows)
        and _worst(recorded - _joined([s.unrenormalised for s in seen_rows])) <= tolerance
    ):
        cause = "they are not renormalised over the sampler's support"
        advice = "Subtract the logsumexp over the recorded support from every log-probability."
    elif all(row.left_padding for row in off) and not all(row.left_padding for row, _ in pairs):
        cause, topic = f"the gap is confined to padded rows ({len(off)} of {len(pairs)})", "padding"
        advice = "Pass the attention mask to the training forward, and position ids that skip the left padding."
    else:
        cause = f"{len(off)} of {len(pairs)} rows are off, and no known fault fits"
        advice = "Check the shift between logits and targets, the attention mask, the positions and the precision."
    raise Failed(step, f"the trainer's log-probabilities are {_off(gap, tolerance)}; {cause}", advice, topic)


def _check_constants(case: Case, step: Step, tolerance: float) -> None:
    """The old policy's and the reference's log-probabilities, against what the witness saw of the rollout."""
    objective, timeline = case.declared.objective, case.continuous
    if case.declared.model.dropout or (objective.score_centering and case.declared.sampling.filtered):
        return
    batches = filter(None, map(timeline.batch, {row.rollout for row in step.rows}))
    witnessed = {
        (batch.index, sample.id): seen for batch in batches for sample, seen in _witnessed_samples(case, batch)
    }
    for row in step.rows:
        seen, offsets = witnessed.get((row.rollout, row.sample)), completion_offsets(row, timeline.sample_of(row))
        if seen is None or not offsets:
            continue
        if old := row.old_logprobs or row.logprobs:
            gap = _worst(old - np.take(seen.logprobs, offsets))
            if not gap <= tolerance and objective.name == "grpo" and not objective.score_centering:
                raise Failed(
                    step,
                    f"the old log-probabilities of sample {row.sample} are {_off(gap, tolerance)} under the weights at "
                    "the start of its rollout batch" + ("; they are the current ones" * (old == row.logprobs)),
                    "Compute them once, before the rollout batch's first update, and keep them for the ratio.",
                )
        if row.ref_logprobs and seen.initial and not objective.moving_reference:
            gap = _worst(row.ref_logprobs - np.take(seen.initial, offsets))
            case.largest("reference_gap", gap)
            if not gap <= tolerance:
                follows = row.logprobs and _worst(np.subtract(row.ref_logprobs, row.logprobs)) <= tolerance
                raise Failed(
                    step,
                    f"the reference's log-probabilities of sample {row.sample} are {_off(gap, tolerance)} under the "
                    "initial weights" + ("; they follow the policy" if follows else ""),
                    _FROZEN_COPY,
                )


def _check_reference_stands_still(case: Case) -> None:
    """Exact, where a reference that follows the policy would stay inside a wide tolerance."""
    for worker in case.arm.continuous.workers:
        for step in case.continuous.steps:
            state = worker.updates[step.index].state
            if worker.start and state and state.reference != worker.start.state.reference:
                raise Failed(step, "the KL reference's weights changed; it must stay the initial model", _FROZEN_COPY)


def _note_drift(case: Case, tolerance: float) -> None:
    seen = [seen for batch in case.continuous.batches for _, seen in _witnessed_samples(case, batch) if seen.initial]
    if seen and _worst(_joined([s.logprobs for s in seen]) - _joined([s.initial for s in seen])) <= tolerance:
        case.did_not_arise(
            "telling stale or initial log-probabilities from current ones: they moved too little"
        )


def _check_on_policy(case: Case, tolerance: float) -> None:
    """Where the witness did not attend, sampler and trainer must still agree with each other."""
    declared = case.declared
    if (
        declared.model.dropout
        or declared.sampling.other_filters
        or (declared.sampling.filtered and not declared.objective.score_centering)
    ):
        return
    for timeline, step in case.all_steps():
        for row in step.rows:
            sample, batch = timeline.sample_of(row), timeline.batch(row.rollout)
            offsets = completion_offsets(row, sample)
            if (
                sample
                and batch
                and offsets
                and sample.logprobs
                and row.logprobs
                and batch.shares[0].policy_version == step.index - 1
            ):
                gap = _worst(row.logprobs - np.take(sample.logprobs, offsets))
                if not gap <= tolerance:
                    cause = (
                        f"on sample {sample.id} sampler and trainer differ by {gap:.2g} nats (tolerance "
                        f"{tolerance:.2g})"
                    )
                    raise Failed(step, cause, "Check that both run the same weights, positions and temperature.")


def _far_closer(recorded: Floats, rival: Floats, declared: Floats) -> bool:
    """A wide tolerance must not hide a wrong formula that fits many times better than the declared one."""
    miss, rival_miss = (float(np.sqrt(np.mean((recorded - values) ** 2))) for values in (declared, rival))
    return len(recorded) >= 16 and miss > max(3 * rival_miss, 1e-3)


def _joined(lists: list[list[float] | None]) -> Floats:
    return np.array([value for values in lists for value in values or []], dtype=float)


def _worst(gaps: Floats) -> float:
    return float(np.abs(gaps).max(initial=0))


def _off(gap: float, tolerance: float) -> str:
    return f"up to {gap:.2g} nats (tolerance {tolerance:.2g}) from a plain forward pass"
