"""advantage-replay: advantages follow from rewards by the declared estimator."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from rlqual.evidence import Batch, Floats, Step, joined
from rlqual.evidence.declaration import LOOP, with_inferred
from rlqual.evidence.trajectories import Segment, Trajectory, advantage_fields
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.chain.signal import is_mixed
from rlqual.gates.needs import ROLLOUTS, Need, needs
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.phrases import some
from rlqual.gates.replay.estimates import ROUNDING, Estimate, NamedEstimate
from rlqual.gates.replay.hypotheses import Hypothesis, fit_slopes
from rlqual.reference.advantages import BASELINES, DEVIATIONS, group_relative, normalized_then_summed
from rlqual.reference.formulas import ESTIMATOR
from rlqual.reference.registry import IN_FORCE
from rlqual.reference.token_loss import KL_ESTIMATORS
from rlqual.reference.tolerances import epsilon

COMMON_EPSILONS = (0.0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
SUSPECT_RESIDUE = 0.01
WHITENING_EPS = 1e-8
_UNCHANGED = "Keep advantages in float32, unchanged, and reorder them with their rows."
_GROUPING = "Take each baseline over all samples of one prompt, from every worker, by group id."


def _is_built_in(case: Case) -> bool:
    return case.declared.objective.estimator == group_relative.name


def _has_reference(case: Case) -> bool:
    baseline, std = case.declared.objective.baseline, case.declared.objective.std
    return not _is_built_in(case) or (baseline in BASELINES and std in DEVIATIONS) or baseline == std == "none"


DECLARED_STD = Need(
    "std",
    lambda case: not (_is_built_in(case) and case.declared.omits("objective.std")),
    "`objective.std` is not declared, so the estimator is not known",
    "objective.std",
)
REFERENCE = Need("estimator", _has_reference, "there is no reference for the declared baseline and std")


@needs(DECLARED_STD)
@needs(REFERENCE)
@needs(ROLLOUTS)
def follow_from_the_rewards(case: Case) -> None:
    nonzero = 0
    for _, batch in case.all_batches():
        case.cover("samples", recorded=len(batch.samples))
        with case.check("estimator"):
            if batch.samples:
                estimate = _estimate(case, batch)
                nonzero += int(np.count_nonzero(estimate.values_and_tolerances()[0]))
                _check_batch(case, batch, estimate)
    case.measured["nonzero"] = nonzero
    _warn_of_no_epsilon(case)
    if nonzero or case.blind_spots:
        return
    if "estimator" in case.declared.assumed:
        raise Unmeasured("every advantage is 0 but for rounding, which any estimator gives")
    case.did_not_arise("the estimator's formula: every advantage is 0")


@needs(DECLARED_STD)
@needs(REFERENCE)
def reach_the_loss(case: Case) -> None:
    for timeline, step in case.all_steps():
        case.cover("trained rows", recorded=len(step.segments))
        with case.check("way to the loss"):
            _check_arrival(case, TrainedBatch(timeline, step, case.declared))


def _warn_of_no_epsilon(case: Case) -> None:
    """A loop's rewards cannot be made equal from outside, to see what it does with them."""
    declared, by_batch = case.declared, case.declared.objective.std == "batch_sample"
    if declared.trainer != LOOP or declared.objective.std_eps or declared.objective.std == "none":
        return
    divided = (
        own for _, batch in case.all_batches() for own in ([batch.samples] if by_batch else batch.groups.values())
    )
    if "objective.std_eps" not in declared.left_out and all(map(is_mixed, divided)):
        flat = f"no {'batch' if by_batch else 'group'} of equal rewards came"
        case.warn("advantages", f"objective.std_eps is 0, and {flat}. Unless the loop guards it, the first gives 0/0.")


def _estimate(case: Case, batch: Batch) -> Estimate:
    """The declared one. A baseline or an epsilon that was left out is taken from the first batch that shows it."""
    rewards, objective = [sample.reward for sample in batch.samples], case.declared.objective
    if not all(math.isfinite(reward or 0) for reward in rewards):
        raise Unmeasured(f"a reward of rollout {batch.index} is not finite")
    without = [one for one in batch.samples if one.advantage is None and not (one.error or one.is_spare)]
    if any(len(sample.sampled) or not len(sample.completion) for sample in without) or len(without) == len(rewards):
        raise case.lacks("advantages", f"rollout {batch.index} has no advantage for each sample", "advantages=")
    if any(sample.token_advantages is not None for sample in batch.samples):
        raise Unmeasured("there is no reference for advantages that vary along a response")
    groups = [sample.group for sample in batch.samples]
    declared = Estimate(rewards, groups, str(objective.baseline), str(objective.std), objective.std_eps)
    declared = _with_kl_penalty(case, batch, _with_each_normalized(case, batch, declared))
    if not _is_built_in(case):
        formula = IN_FORCE.get().find(ESTIMATOR, objective.estimator)
        declared = NamedEstimate(**vars(declared), formula=formula, objective=objective)
        declared.of(np.array(rewards, float))  # says why, if it gives no advantages
    recorded = _recorded(batch, declared)
    declared = _by_episode(declared, batch, recorded)
    open_keys = set(case.declared.left_out) - set(case.declared.inferred)
    if declared.gives(recorded):
        return declared
    for baseline in BASELINES if "objective.baseline" in open_keys else [declared.baseline]:
        for other in _with_fitted_eps(replace(declared, baseline=baseline), recorded):
            if other.gives(recorded) and (other.eps == declared.eps or "objective.std_eps" in open_keys):
                settings = {"objective.baseline": baseline, "objective.std_eps": other.eps}
                settings = {key: value for key, value in settings.items() if key in open_keys}
                case.declared = with_inferred(case.declared, settings)
                case.measured["inferred"] = settings
                return other
    return declared


def _with_each_normalized(case: Case, batch: Batch, plain: Estimate) -> Estimate:
    if not case.declared.objective.normalize_each_reward:
        return plain
    weights = case.declared.reward.weights
    scores = [[(sample.rewards or {}).get(name) for sample in batch.samples] for name in weights]
    totals, size = normalized_then_summed(scores, list(weights.values()), plain.groups, plain.eps)
    rewards = [None if own is None else float(total) for own, total in zip(plain.rewards, totals, strict=True)]
    return replace(plain, rewards=rewards, inherited=size)


def _with_kl_penalty(case: Case, batch: Batch, plain: Estimate) -> Estimate:
    objective = case.declared.objective
    if not objective.kl_in_reward:
        return plain
    if objective.reward_kl_estimator not in KL_ESTIMATORS or any(one.reference_gaps is None for one in batch.samples):
        raise Unmeasured(f"the KL term of the reward (`{objective.reward_kl_estimator}`) could not be computed again")
    terms = [KL_ESTIMATORS[objective.reward_kl_estimator](joined([one.reference_gaps])).value for one in batch.samples]
    penalties = [objective.kl_in_reward * float(own.sum()) for own in terms]
    rewards = [None if own is None else own - less for own, less in zip(plain.rewards, penalties, strict=True)]
    # k3 is a small difference of numbers near 1.
    size = max(float(abs(own).sum()) + np.count_nonzero(own) * (objective.reward_kl_estimator == "k3") for own in terms)
    size *= max(1.0, epsilon(case.declared.model.dtype) / ROUNDING / 2)  # a trainer may take it in its forward dtype
    return replace(plain, rewards=rewards, inherited=plain.inherited + objective.kl_in_reward * size)


def _recorded(batch: Batch, declared: Estimate) -> Floats:
    """Given by token, the advantage of a sample that has none to train on is nowhere. Its reward still counts."""
    recorded = np.array([sample.advantage for sample in batch.samples], dtype=float)
    return np.where(
        [sample.advantage is None for sample in batch.samples], declared.values_and_tolerances()[0], recorded
    )


def _by_episode(estimate: Estimate, batch: Batch, recorded: Floats) -> Estimate:
    """Trainers differ on whether the parts of one episode count once."""
    if all(sample.episode is None for sample in batch.samples) or estimate.gives(recorded):
        return estimate
    once = replace(estimate, episodes=[sample.episode for sample in batch.samples])
    return once if once.gives(recorded) else estimate


def _with_fitted_eps(estimate: Estimate, recorded: Floats) -> Iterator[Estimate]:
    """An epsilon as large as a usual deviation would pass another estimator off as this one."""
    yield estimate
    fitted = estimate.fitted_eps(recorded)
    for eps in (*COMMON_EPSILONS, float(f"{fitted:.2g}")):
        if 0 <= eps <= max(COMMON_EPSILONS):
            yield replace(estimate, eps=eps)


def _check_arrival(case: Case, batch: TrainedBatch) -> None:
    step, estimator = batch.step, case.declared.estimator
    rows = step.trained_rows
    samples = [batch.timeline.sample_of(segment) for segment in rows]
    own = np.array([sample and sample.advantage for sample in samples], dtype=float)
    arrived = np.array([segment.advantage for segment in rows], dtype=float)
    lengths = np.array([len(segment.trained) for segment in rows])
    values, tolerances = _as_due(own, lengths, estimator.whitened)
    seen = np.array([segment.advantage is not None for segment in rows], dtype=bool) & ~np.isnan(values)
    varies = np.array([sample is not None and sample.token_advantages is not None for sample in samples], dtype=bool)
    wrong = np.flatnonzero(seen & ~varies & ~(abs(arrived - values) <= tolerances))
    if len(wrong):
        at = wrong[0]
        problem = f"sample {rows[at].sample} reaches the loss with the advantage {arrived[at]:.6g}"
        problem += f", and its own is {values[at]:.6g}"
        values, tolerances = _as_due(own, lengths, not estimator.whitened)
        other = replace(estimator, whitened=not estimator.whitened)
        flags = next((flags for flags, known in case.declared.estimator_flags.items() if known == other), None)
        if flags and all(abs(arrived - values) <= tolerances):
            raise _of_other_flags(case, step, problem, flags)
        raise _unless_second_hand(case, filter(None, samples), Failed(step, problem, _UNCHANGED))
    for segment, sample in zip(rows, samples, strict=True):
        _check_along_the_tokens(step, segment, sample)
    if not seen.all() and not _slopes_show_them(batch):
        reason = "the advantages that reach the loss were not recorded, one for each row"
        raise case.lacks("advantages", reason, "advantages=")
    case.cover("trained rows", compared=len(step.segments))


def _check_along_the_tokens(step: Step, segment: Segment, sample: Trajectory | None) -> None:
    if sample is None or (segment.token_advantages is None and sample.token_advantages is None):
        return
    arrived, own = segment.advantages(sample), replace(segment, **advantage_fields(None)).advantages(sample)
    if arrived is None or own is None:
        raise Unmeasured(f"the advantages of sample {sample.id} vary along its tokens, and cannot be followed")
    if len(wrong := np.flatnonzero(~np.isclose(arrived, own, rtol=ROUNDING, atol=1e-30))):
        at = wrong[0]
        cause = f"token {at} of sample {sample.id} reaches the loss with the advantage {arrived[at]:.6g}"
        raise Failed(step, f"{cause}, and its own is {own[at]:.6g}", _UNCHANGED)


def _as_due(advantages: Floats, lengths: Floats, whitened: bool) -> tuple[Floats, Floats]:
    """What should reach the loss, and its tolerance. Whitening goes over the kept tokens."""
    if not whitened or not len(advantages):
        return advantages, ROUNDING * abs(advantages) + 1e-30
    mean = advantages @ lengths / lengths.sum()
    deviation = np.sqrt((advantages - mean) ** 2 @ lengths / max(lengths.sum() - 1, 1) + WHITENING_EPS)
    values, size = (advantages - mean) / deviation, abs(advantages).max() / deviation
    return values, 16 * ROUNDING * (size + abs(values) * (1 + size**2))  # float32 sums of squares


def _of_other_flags(case: Case, where: Batch | Step, problem: str, flags: str) -> Failed | Unmeasured:
    if "estimator" in case.declared.assumed:
        return Unmeasured(
            f"the advantages are those of {flags}, which no file records. If that was meant, pass it here"
        )
    return Failed(where, f"{problem}; they are those of {flags}", "Check that the flags reach the trainer.")


def _unless_second_hand(case: Case, samples: Iterable[Trajectory], mismatch: Failed) -> Failed | Unmeasured:
    """Some trainers keep other rewards in the trained batch than those that they normalised."""
    doubt = case.declared.unsaved.get("rewards")
    if doubt and any(sample.second_hand for sample in samples):
        return Unmeasured(f"in {mismatch.place.label} {mismatch.cause}, but {doubt}")
    return mismatch


def _slopes_show_them(batch: TrainedBatch) -> bool:
    if batch.weights is None or batch.recorded_slopes is None:
        return False
    try:
        fit = fit_slopes(batch, Hypothesis("", "", batch.weights, batch.declared.objective))
    except Unmeasured:
        return False
    return not batch.has_signal if fit is None else fit.proportional


def _check_batch(case: Case, batch: Batch, declared: Estimate) -> None:
    for number, group in batch.groups.items():
        if len(prompts := {sample.prompt_id for sample in group}) > 1:
            cause = f"the baseline of group {number} spans several prompts ({some(sorted(prompts))})"
            raise Failed(batch, cause, _GROUPING)
    recorded = _recorded(batch, declared)
    values, tolerances = declared.values_and_tolerances()
    gaps = abs(recorded - values)
    case.count("samples", len(recorded))
    case.cover("samples", compared=len(recorded))
    for value, gap, tolerance in zip(values, gaps, tolerances, strict=True):
        if value:
            case.within("largest_gap", gap, "tolerance", tolerance)
        else:
            case.within("flat_group_gap", gap, "flat_group_tolerance", tolerance)
    if not declared.gives(recorded):
        raise _explain(case, batch, declared, recorded)
    if gaps[values == 0].max(initial=0) > SUSPECT_RESIDUE:
        case.warn(
            "advantages",
            "Groups of equal rewards get advantages that are not 0: float32 rounding, divided by little more than "
            "the epsilon. They are trained on as if they had a signal. Raise objective.std_eps, or set them to 0.",
        )


def _explain(case: Case, batch: Batch, declared: Estimate, recorded: Floats) -> Failed | Unmeasured:
    values, tolerances = declared.values_and_tolerances()
    at = int(np.argmax(np.nan_to_num(abs(recorded - values) - tolerances, nan=np.inf)))
    sample = batch.samples[at]
    numbers = f"group {sample.group}, sample {sample.id} has the advantage {recorded[at]:.6g} for {values[at]:.6g}"
    for flags, other in case.declared.estimator_flags.items():
        estimate = replace(declared, baseline=str(other.baseline), std=str(other.std))
        if other.whitened == case.declared.whitened and _by_episode(estimate, batch, recorded).gives(recorded):
            return _of_other_flags(case, batch, numbers, flags)
    assumed = "estimator" in case.declared.assumed  # so another sound one accuses no one
    rivals = [*_faults(batch, declared), *([] if assumed else _other_estimators(declared))]
    fits = [(cause, advice) for cause, advice, estimate in rivals if estimate.gives(recorded)]
    if declared.gives(-recorded):
        fits.append(("their sign is flipped", "Subtract the baseline from the reward."))
    order = np.argsort(values)
    if not fits and all(abs(np.sort(recorded) - values[order]) <= tolerances[order]):
        fits.append(("they belong to other rows", "Reorder the advantages whenever the rows are reordered."))
    if fits:
        causes = "; or, which this batch cannot tell apart, ".join(list(dict.fromkeys(cause for cause, _ in fits))[:4])
        return _unless_second_hand(case, batch.samples, Failed(batch, f"{numbers}: {causes}", fits[0][1]))
    cause = f"{numbers}; no known estimator reproduces the advantages"
    if isinstance(declared, NamedEstimate):
        cause += f" (declared is {declared})"
    if assumed:
        return Unmeasured(f"in rollout {batch.index} {cause}. {case.declared.unsaved.get('hook', '')}".strip())
    return _unless_second_hand(case, batch.samples, Failed(batch, cause, "Compare the code with the formula."))


def _faults(batch: Batch, declared: Estimate) -> Iterator[tuple[str, str, Estimate]]:
    if None in declared.rewards:
        zeros: list[float | None] = [reward or 0.0 for reward in declared.rewards]
        advice = "Leave unscored rows out of the statistics, with advantage 0."
        yield "an unscored row is counted as reward 0", advice, replace(declared, rewards=zeros)
    if declared.rewards != (given := [sample.reward for sample in batch.samples]):
        cause = "they follow from the plain sum of the rewards, without the declared normalization or KL term"
        yield cause, "Follow the setting to the estimator.", replace(declared, rewards=given)
    raw = [sample.raw_reward for sample in batch.samples]
    if any(reward is not None for reward in raw):
        yield "they follow from the unshaped rewards", "Shape the rewards first.", replace(declared, rewards=raw)

    places, count = range(len(batch.samples)), len(batch.groups)
    size = max(1, len(places) // count)
    rank_of = {sample.id: rank for rank, own in enumerate(batch.samples_by_rank) for sample in own}
    by_worker = [sample.group * len(batch.shares) + rank_of[sample.id] for sample in batch.samples]
    for how, groups in (
        (f"a baseline spans several prompts (consecutive blocks of {size} rows)", [at // size for at in places]),
        (f"a baseline spans several prompts (rows {count} apart)", [at % count for at in places]),
        ("a baseline spans several prompts (the whole batch)", [0 for _ in places]),
        ("each worker takes a baseline over its own part of a group", by_worker),
    ):
        for std in dict.fromkeys([declared.std, "group_sample", "none"]):
            yield how, _GROUPING, replace(declared, groups=groups, std=std)


def _other_estimators(declared: Estimate) -> Iterator[tuple[str, str, Estimate]]:
    advice = "Make the estimator the declared one, or declare the one that you mean."
    for baseline in BASELINES:
        for std in (std for std in DEVIATIONS if std != "batch_advantages" or declared.std == "none"):
            other = Estimate(declared.rewards, declared.groups, baseline, std, declared.eps, episodes=declared.episodes)
            yield f"they are those of {other} (declared is {declared})", advice, other
    yield "epsilon is added to the variance, inside the root", advice, replace(declared, eps_inside_root=True)
    for eps in COMMON_EPSILONS:
        cause = f"the deviation's epsilon is {eps:g} for the declared {declared.eps:g}"
        yield cause, advice, replace(declared, eps=eps)
