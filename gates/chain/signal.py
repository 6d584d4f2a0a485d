"""The three signals that must meet in one update: mixed rewards, a kept advantage, and the reward term's gradient."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np

from rlqual.evidence import Declaration, Floats, Segment, Step, Timeline, Trajectory, joined
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.needs import ROLLOUTS, TRAINED_ROWS, needs
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.phrases import some
from rlqual.reference import token_loss
from rlqual.reference.aggregation import AGGREGATIONS, row_weights
from rlqual.reference.slopes import advantage_of

LUCKY_SHARE = 0.05
_FINITE_REWARD = "Return a finite reward, or None for a completion that cannot be scored."


def is_mixed(group: Sequence[Trajectory], before_shaping: bool = False) -> bool:
    scores = (sample.raw_reward if before_shaping else sample.reward for sample in group)
    rewards = [reward for reward in scores if reward is not None]
    return bool(rewards) and all(map(math.isfinite, rewards)) and min(rewards) < max(rewards)


def _rewarded_rows(case: Case, step: Step) -> list[Segment]:
    """Those whose advantage can come from the reward: of mixed groups, or all under a critic."""
    if not case.declared.grouped:
        return step.segments
    batches = case.continuous.batches_of(step)
    mixed = {(b.index, s.id) for b in batches for group in b.groups.values() if is_mixed(group) for s in group}
    return [segment for segment in step.segments if (segment.rollout, segment.sample) in mixed]


def has_signal(case: Case, step: Step) -> bool:
    """Whether the reward gives a nonzero advantage to a token that the loss keeps."""
    return any(len(row.trained) and _has_advantage(case.continuous, row) for row in _rewarded_rows(case, step))


def lacks_advantages(case: Case) -> str:
    """The keyword to name, if no advantage was recorded at all."""
    rows = ((timeline, segment) for timeline, step in case.all_steps() for segment in step.segments)
    recorded = any(advantage_of(segment, timeline.sample_of(segment)) is not None for timeline, segment in rows)
    return "" if recorded else "advantages="


@needs(ROLLOUTS)
def mixed_reward_groups(case: Case) -> None:
    groups = [group for batch in case.continuous.batches for group in batch.groups.values()]
    mixed = sum(map(is_mixed, groups))
    case.measured.update(groups=len(groups), mixed=mixed, mixed_required=1)
    case.cover("groups", recorded=len(groups), compared=len(groups))
    if not mixed:
        raise case.never_seen(*_explain_flat_groups(groups))
    _require_more_than_luck([sample for group in groups for sample in group if sample.reward is not None])
    unshaped = [{sample.raw_reward for sample in group if sample.reward is not None} for group in groups]
    if all(len(rewards) < 2 and None not in rewards for rewards in unshaped):
        case.did_not_arise("a signal from the reward itself: only the length shaping tells samples apart")
        case.warn(
            "reward", "The reward itself is equal within every group; only the length shaping tells samples apart."
        )


def _require_more_than_luck(samples: list[Trajectory]) -> None:
    """A response cut off before its answer can still end on the right number."""
    usual, _ = Counter(sample.reward for sample in samples).most_common(1)[0]
    others = [sample for sample in samples if sample.reward != usual]
    truncated = sum(sample.finish == "length" for sample in samples)
    rare = len(others) <= LUCKY_SHARE * len(samples) and truncated >= (1 - LUCKY_SHARE) * len(samples)
    if rare and all(sample.finish == "length" for sample in others):
        raise Unmeasured(
            f"{truncated} of {len(samples)} responses were truncated, and all rewards are {usual:g} but for "
            f"{len(others)} of those, which luck explains. Raise sampling.max_new_tokens, so that responses "
            "reach an answer"
        )


def nonzero_masked_advantages(case: Case) -> None:
    timeline, updates = case.continuous, []
    rows = known = nonzero = truncated = tokens = 0
    for step in timeline.steps:
        before = tokens
        for segment in _rewarded_rows(case, step):
            sample = timeline.sample_of(segment)
            rows += 1
            known += advantage_of(segment, sample) is not None
            if _has_advantage(timeline, segment):
                nonzero += 1
                truncated += sample is not None and sample.finish == "length"
                tokens += len(segment.trained)
        if tokens > before:
            updates.append(step.index)
    if not known:
        raise _no_advantage_known(case, rows)
    case.measured.update(updates=updates, tokens=tokens, tokens_required=1)
    whose = "rows of mixed groups" if case.declared.grouped else "trained rows"
    case.cover(whose, recorded=rows, compared=known)
    if not nonzero:
        advice = "Check that baselines are taken over each prompt's group, from the rewards as scored."
        raise case.never_seen(f"all {rows} {whose} have a zero or non-finite advantage", advice)
    if not tokens:
        cause = f"no unmasked token has an advantage: the loss mask drops all {nonzero} rows that have one"
        advice = "Check how the loss mask is built."
        if case.declared.objective.mask_truncated or truncated == nonzero:
            cause += "; they are all marked truncated, and truncated rows are masked"
            advice = (
                "Raise sampling.max_new_tokens, and check that the trainer knows every stop token that the sampler "
                "uses."
            )
        raise case.never_seen(cause, advice)
    if not case.declared.grouped:
        case.held_in_part("advantages are kept, but not relative to a group, so they may not come from the reward")


def _no_advantage_known(case: Case, rewarded_rows: int) -> Failed | Unmeasured:
    """The rollouts' own masks can still show that none will reach the loss."""
    groups = (group for batch in case.continuous.batches for group in batch.groups.values() if is_mixed(group))
    kept = Counter(len(one.sampled) > 0 for group in groups for one in group if len(one.completion))
    if case.declared.grouped and kept[False] and not kept[True]:
        cause = f"no unmasked token can have an advantage: all {kept[False]} samples of mixed groups are masked whole"
        return case.never_seen(cause, "Check what masks or removes samples before training.")
    TRAINED_ROWS.require(case)
    if rewarded_rows or "updates" in case.declared.assumed:  # then some may not have been saved
        return case.lacks("advantages", "no advantage was recorded", "advantages=")
    return case.never_seen("no mixed group was trained on", "Check which rows reach the loss, or run more updates.")


def all_is_finite(case: Case) -> None:
    for timeline in (case.continuous, case.restarted):
        problems = [*islice(_nonfinite_rewards(timeline), 1), *islice(_nonfinite_gradients(timeline), 1)]
        with case.check("values"):  # one NaN makes the next
            if problems:
                raise min(problems, key=lambda problem: problem.place.update or 0)
    for _, step in case.all_steps():
        case.cover("updates", recorded=1, compared=all(share.tensors for share in step.shares))
    replays = (worker.replayed_rewards for worker in case.arm.continuous.workers)
    for rescored in (rescored for replay in replays if replay for rescored in replay.rollouts):
        batch = case.continuous.batch(rescored.rollout)
        if batch and (count := sum(not math.isfinite(reward or 0) for reward in rescored.first)):
            cause = f"the reward function gives {count} completions a non-finite reward, which the trainer passes over"
            raise Failed(batch, cause, _FINITE_REWARD)


def reward_makes_a_gradient(case: Case) -> None:
    if case.mismatches:  # nothing can be read off a gradient that is not finite
        return
    timeline = case.continuous
    starts = [worker.start for worker in case.arm.continuous.workers if worker.start]
    if any(start.settings.get("model.trainable_parameters") == 0 for start in starts):
        cause = "the model has no trainable parameters, so there is no gradient and Adam's state stays empty"
        raise case.never_seen(cause, "Load the model or adapter for training (PEFT: is_trainable=True).")
    steps = [step for step in timeline.steps if step.shares[0].tensors]
    if not steps:
        raise case.lacks("gradients", "no gradient was recorded")
    if len(steps) < len(timeline.steps):
        case.could_not_look(f"only {len(steps)} of {len(timeline.steps)} updates have a recorded gradient")
    case.measured["gradient_norms"] = [step.gradient_norm for step in timeline.steps]
    with_signal = [step for step in steps if has_signal(case, step)]
    if overflowed := [step.index for step in steps if step.overflowed]:
        case.measured["overflowed_updates"] = overflowed
        if not (with_signal := [step for step in with_signal if not step.overflowed]):
            raise Unmeasured(
                f"the scaled gradient overflowed in update {some(overflowed, 8)}, and no other has a signal. Raise "
                "--updates until the loss scale has settled, or start from a lower scale"
            )
    moving = [step.index for step in steps if step.gradient_norm]
    if not with_signal:
        of_other_updates = TRAINED_ROWS.met(case) and not any(step.segments for step in steps)
        if not moving and not of_other_updates:
            cause = f"the gradient is zero in every update (update {some(step.index for step in steps)})"
            advice = "Look for rewards without spread, an empty loss mask, or a detach in the loss."
            raise case.never_seen(cause, advice)
        reason = "no update is known to have a nonzero advantage on a kept token"
        raise case.lacks("signal", reason, lacks_advantages(case))
    pulls = {step.index: reward_term_pulls(timeline, step, case.declared) for step in with_signal if step.gradient_norm}
    case.measured["updates_with_all_three_signals"] = [index for index, pull in pulls.items() if pull]
    if any(pulls.values()):
        return
    if None in pulls.values():
        raise case.lacks(
            "slopes",
            "the gradient is finite, but a KL or entropy term alone could have made it; record the tensor of "
            "log-probabilities that the loss is computed from",
        )
    advice = "Look for a detach, a no_grad or a zero factor between the log-probabilities and the policy loss."
    if pulls:
        cause = (
            f"in update {some(pulls)} the gradient comes from the KL or entropy term alone; the reward term adds none"
        )
        raise case.never_seen(cause, advice)
    cause = f"the gradient is zero in every update with a reward signal (update {some(s.index for s in with_signal)})"
    if moving:
        cause += f", and nonzero only in update {some(moving)}: the signals lie in different updates"
    raise case.never_seen(cause, advice)


def _nonfinite_rewards(timeline: Timeline) -> Iterator[Failed]:
    for batch in timeline.batches:
        for what, sample in product(("reward", "raw_reward", "advantage"), batch.samples):
            value = getattr(sample, what)
            if value is not None and not math.isfinite(value):
                cause = f"group {sample.group}, sample {sample.id} has the non-finite {what} {value}"
                yield Failed(batch, cause, f"{_FINITE_REWARD} Keep an epsilon in the divisor.")


def _nonfinite_gradients(timeline: Timeline) -> Iterator[Failed]:
    for step in timeline.steps:
        if step.overflowed and all(np.isfinite(joined([row.logprobs, *_loops(row)])).all() for row in step.segments):
            continue  # the loss is sound, so a lower scale may cure it
        tensors = (tensor for share in step.shares for tensor in share.tensors)
        bad = list(dict.fromkeys(t.name for t in tensors if t.nonfinite or not math.isfinite(t.gradient_norm or 0)))
        if bad and step.segments and not step.trained_rows:
            cause = "the gradient is non-finite at a step with no loss tokens, as when the loss divides 0 by 0"
            yield Failed(step, cause, "Floor the token count in the loss's denominator at 1.")
        elif bad:
            advice = "Look for 0 times infinity under the mask, an overflowing ratio or KL term, or too high a rate."
            yield Failed(step, f"the gradient is non-finite in {some(bad, 2)}", advice)


def _loops(segment: Segment) -> list[Floats]:
    return [] if segment.slopes is None else list(segment.slopes)


def _has_advantage(timeline: Timeline, segment: Segment) -> bool:
    advantage = advantage_of(segment, timeline.sample_of(segment))
    return bool(advantage and math.isfinite(advantage))


def _explain_flat_groups(groups: list[list[Trajectory]]) -> tuple[str, str]:
    samples = [sample for group in groups for sample in group]
    values = {sample.reward for sample in samples}
    kinds = Counter(map(_flat_kind, groups))
    counts = ", ".join(f"{n} {kind}" for kind, n in kinds.most_common())
    cause = f"no group has reward spread; of {len(groups)} groups, {counts}"
    if len(values) == 1 and (only := values.pop()) is not None:
        cause += f"; all rewards are {only:g}"
    truncated = sum(sample.finish == "length" for sample in samples)
    if truncated == len(samples):
        cause += f"; all {truncated} samples were truncated"
    elif truncated:
        cause += f"; {truncated} of {len(samples)} samples were truncated"

    if all(len(group) < 2 for group in groups):
        return f"{cause}; each group holds one sample", "Set sampling.samples_per_prompt to 2 or more."
    if all(len({(s.completion.tobytes(), s.text) for s in group}) == 1 for group in groups):
        advice = "Raise sampling.temperature, loosen top_p and top_k, and give each sample its own random stream."
        return f"{cause}; every group consists of identical samples", advice
    if 2 * truncated > len(samples) and set(kinds) == {"all wrong"}:
        return cause, "Raise sampling.max_new_tokens, so that responses reach an answer."
    by_kind = {
        "all wrong": "Use easier prompts or a stronger model, and check that the reward can read the model's answers.",
        "all right": "Use harder prompts: the model already solves these.",
        "non-finite": _FINITE_REWARD,
    }
    return cause, by_kind.get(kinds.most_common(1)[0][0], "Check that the reward depends on the completion.")


def _flat_kind(group: list[Trajectory]) -> str:
    rewards = [sample.reward for sample in group if sample.reward is not None]
    if not rewards:
        return "unscored"
    if not all(map(math.isfinite, rewards)):
        return "non-finite"
    if rewards[0] <= 0:
        return "all wrong"
    return "all right" if rewards[0] >= 1 else "flat at partial credit"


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
        scored = batch.has_reference_logprobs and all(segment.logprobs is not None for segment in step.trained_rows)
        if scored and objective.kl_estimator in token_loss.KL_ESTIMATORS:
            return not _kl_explains(batch, slopes)
        agreement = np.sign(batch.advantages * slopes)[batch.credited & (slopes != 0)]
        if abs(agreement.mean()) > 0.8:  # a KL term knows nothing of the advantages
            return True
    if declared.omits("objective.kl_beta"):
        return None
    if objective.kl_beta == 0 and not objective.entropy_coef:
        return True
    if batch.replayed is None or batch.weights is None:
        return None
    terms = batch.replayed.by_term(np.tile(batch.weights, (3, 1)))
    observed = batch.replayed.observed[0]
    if not (np.isfinite(terms).all() and np.isfinite(observed).all()):
        return None
    without_reward = terms[1:].T @ np.linalg.lstsq(terms[1:].T, observed)[0]
    return bool(np.linalg.norm(observed - without_reward) > batch.replayed.tolerance * np.linalg.norm(observed))


def _kl_explains(batch: TrainedBatch, slopes: Floats) -> bool:
    """Whether the slopes are the KL term's, under any known aggregation and any coefficient."""
    rows = batch.step.trained_rows
    logprobs, reference = joined(row.logprobs for row in rows), joined(row.ref_logprobs for row in rows)
    old = joined(row.logprobs if row.old_logprobs is None else row.old_logprobs for row in rows)
    kl = token_loss.kl(logprobs, old, reference, batch.declared.objective).slope
    for by_row in [np.ones(len(batch.step.segments)), *(row_weights(name, batch.shape) for name in AGGREGATIONS)]:
        if by_row is None or not kl.any():
            continue
        weights = batch.per_token(by_row)
        factor = float((slopes @ (weights * kl)) / ((weights * kl) @ (weights * kl)))
        # A coefficient far above any in use would let the rounding allowance explain anything.
        rounding = 1e-6 * min(abs(factor), 1e3 * (batch.declared.objective.kl_beta or 1.0)) * np.linalg.norm(weights)
        if np.linalg.norm(slopes - factor * weights * kl) <= 1e-5 * np.linalg.norm(slopes) + rounding:
            return True
    return False
