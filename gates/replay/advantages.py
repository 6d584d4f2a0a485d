"""advantage-replay: advantages follow from rewards by the declared estimator."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.declaration import with_inferred
from rlqual.evidence.views import Batch
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import TrainedBatch
from rlqual.gates.phrases import some
from rlqual.gates.replay.hypotheses import Hypothesis, fit_slopes
from rlqual.reference.advantages import BASELINES, DEVIATIONS, centred_and_divisors
from rlqual.reference.tolerances import epsilon, fits_16_bits

ROUNDING = 4 * epsilon("float32")  # of a reward, in the trainer's mean and deviation
COMMON_EPSILONS = (0.0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
SUSPECT_RESIDUE = 0.01
_GROUPING = "Take each baseline over all samples of one prompt, from every worker, by group id."


@dataclass(frozen=True)
class _Estimate:
    rewards: list[float | None]
    groups: list[int]
    baseline: str
    std: str
    eps: float
    eps_inside_root: bool = False

    def values_and_tolerances(self) -> tuple[Floats, Floats]:
        centred, divisors = centred_and_divisors(self.rewards, self.groups, self.baseline, self.std, self.eps)
        if self.eps_inside_root:
            divisors = np.sqrt((divisors - self.eps) ** 2 + self.eps)
        largest = dict.fromkeys(self.groups, 0.0)
        for group, reward in zip(self.groups, self.rewards, strict=True):
            largest[group] = max(largest[group], abs(reward or 0.0))
        values = centred / divisors
        rounding = ROUNDING * np.array([largest[group] for group in self.groups]) / divisors
        rounding[self._exactly_flat()] = 0.0
        return values, rounding * (1 + abs(values) * (self.std != "none")) + ROUNDING * abs(values)

    def gives(self, recorded: Floats) -> bool:
        values, tolerances = self.values_and_tolerances()
        # Rounding leaves the same on every member of a flat group.
        alike = all(np.ptp(recorded[members]) <= 1e-6 * tolerances[members].max() for members in self._flat_groups())
        return alike and bool((abs(recorded - values) <= tolerances).all())

    def _flat_groups(self) -> list[list[int]]:
        members = defaultdict(list)
        for at, (group, reward) in enumerate(zip(self.groups, self.rewards, strict=True)):
            if reward is not None:
                members[group].append(at)
        return [own for own in members.values() if len({self.rewards[at] for at in own}) == 1]

    def _exactly_flat(self) -> list[int]:
        """Where no rounding can arise: 2^n equal rewards of few digits, such as 1 or 0.5, have an exact mean."""
        whole = (own for own in self._flat_groups() if len(own).bit_count() == 1 and self.baseline == "group_mean")
        return [at for own in whole for at in own if fits_16_bits(np.array([self.rewards[at]]))]


def advantage_replay(case: Case) -> None:
    objective = case.declared.objective
    if case.declared.omits("objective.std"):
        raise Unmeasured("`objective.std` is not declared, so the estimator is not known", "objective.std")
    if objective.baseline not in BASELINES or objective.std not in DEVIATIONS:
        raise Unmeasured(
            f"there is no reference for the estimator (baseline {objective.baseline}, std {objective.std})"
        )
    for _, batch in case.all_batches():
        case.cover("samples", recorded=len(batch.samples))
        with case.check("estimator"):
            if batch.samples:
                _check_batch(case, batch, _estimate(case, batch))
    for timeline, step in case.all_steps():
        case.cover("trained rows", recorded=len(step.rows))
        with case.check("way to the loss"):
            _check_arrival(case, TrainedBatch(timeline, step, case.declared))
    if not case.compared("samples") and not case.blind_spots:
        raise Unmeasured("no advantage was recorded")
    if not case.measured.get("nonzero"):
        case.did_not_arise("the estimator's formula: every advantage is 0")


def _estimate(case: Case, batch: Batch) -> _Estimate:
    """The declared one. A baseline or an epsilon that was left out is taken from the first batch that shows it."""
    rewards, objective = [sample.reward for sample in batch.samples], case.declared.objective
    if not all(math.isfinite(reward or 0) for reward in rewards):
        raise Unmeasured(f"a reward of rollout {batch.index} is not finite")
    if any(sample.advantage is None for sample in batch.samples):
        raise Unmeasured(f"rollout {batch.index} has no advantage for each sample", "advantages=")
    groups = [sample.group for sample in batch.samples]
    declared = _Estimate(rewards, groups, str(objective.baseline), str(objective.std), objective.std_eps)
    recorded = np.array([sample.advantage for sample in batch.samples], dtype=float)
    open_keys = set(case.declared.left_out) - set(case.declared.inferred)
    if declared.gives(recorded):
        return declared
    for baseline in BASELINES if "objective.baseline" in open_keys else [declared.baseline]:
        for other in _with_fitted_eps(dataclasses.replace(declared, baseline=baseline), recorded):
            if other.gives(recorded) and (other.eps == declared.eps or "objective.std_eps" in open_keys):
                settings = {"objective.baseline": baseline, "objective.std_eps": other.eps}
                settings = {key: value for key, value in settings.items() if key in open_keys}
                case.declared = with_inferred(case.declared, settings)
                case.measured["inferred"] = settings
                return other
    return declared


def _with_fitted_eps(estimate: _Estimate, recorded: Floats) -> Iterator[_Estimate]:
    """An epsilon as large as a usual deviation would pass another estimator off as this one."""
    yield estimate
    centred, divisors = centred_and_divisors(estimate.rewards, estimate.groups, estimate.baseline, estimate.std, 0.0)
    fitted = np.median((centred / recorded - divisors)[centred != 0]) if centred.any() else 0.0
    for eps in (*COMMON_EPSILONS, float(f"{fitted:.2g}")):
        if 0 <= eps <= max(COMMON_EPSILONS):
            yield dataclasses.replace(estimate, eps=eps)


def _check_arrival(case: Case, batch: TrainedBatch) -> None:
    step, unseen = batch.step, False
    for row in step.rows:
        sample = batch.timeline.sample_of(row)
        if sample is None or sample.advantage is None or row.advantage is None:
            unseen = True
        elif not math.isclose(row.advantage, sample.advantage, rel_tol=ROUNDING, abs_tol=1e-30):
            cause = (
                f"sample {sample.id} reaches the loss with the advantage {row.advantage:.6g}, and its own "
                f"is {sample.advantage:.6g}"
            )
            raise Failed(step, cause, "Keep advantages in float32, unchanged, and reorder them with their rows.")
    if unseen and not _slopes_show_them(batch):
        raise Unmeasured("the advantages that reach the loss were not recorded, one for each row", "advantages=")
    case.cover("trained rows", compared=len(step.rows))


def _slopes_show_them(batch: TrainedBatch) -> bool:
    if batch.weights is None or batch.recorded_slopes is None:
        return False
    try:
        fit = fit_slopes(batch, Hypothesis("", "", batch.weights, batch.declared.objective))
    except Unmeasured:
        return False
    return not batch.has_signal if fit is None else fit.proportional


def _check_batch(case: Case, batch: Batch, declared: _Estimate) -> None:
    for number, group in batch.groups.items():
        if len(prompts := {sample.prompt_id for sample in group}) > 1:
            raise Failed(
                batch, f"the baseline of group {number} spans several prompts ({some(sorted(prompts))})", _GROUPING
            )
    recorded = np.array([sample.advantage for sample in batch.samples], dtype=float)
    values, tolerances = declared.values_and_tolerances()
    gaps = abs(recorded - values)
    case.count("samples", len(recorded))
    case.count("nonzero", int(np.count_nonzero(values)))
    case.cover("samples", compared=len(recorded))
    for prefix, chosen in (("", values != 0), ("flat_group_", values == 0)):
        for gap, tolerance in zip(gaps[chosen], tolerances[chosen], strict=True):
            case.within(f"{prefix or 'largest_'}gap", gap, f"{prefix}tolerance", tolerance)
    if declared.gives(recorded):
        if gaps[values == 0].max(initial=0) > SUSPECT_RESIDUE:
            case.warn(
                "advantages",
                "Groups of equal rewards get advantages that are not 0: float32 rounding, divided by little more than "
                "the epsilon. They are trained on as if they had a signal. Raise objective.std_eps, or set them to 0.",
            )
        return
    at = int(np.argmax(np.nan_to_num(gaps - tolerances, nan=np.inf)))
    sample = batch.samples[at]
    numbers = f"group {sample.group}, sample {sample.id} has the advantage {recorded[at]:.6g} for {values[at]:.6g}"
    fits = [(cause, advice) for cause, advice, estimate in _alternatives(batch, declared) if estimate.gives(recorded)]
    if declared.gives(-recorded):
        fits.append(("their sign is flipped", "Subtract the baseline from the reward."))
    if not fits and np.allclose(
        np.sort(recorded), np.sort(values), rtol=0, atol=float(tolerances[values != 0].max(initial=0))
    ):
        fits.append(("they belong to other rows", "Reorder the advantages whenever the rows are reordered."))
    if not fits:
        raise Failed(
            batch, f"{numbers}; no known estimator reproduces the advantages", "Compare the code with the formula."
        )
    causes = list(dict.fromkeys(cause for cause, _ in fits))
    raise Failed(batch, f"{numbers}: {'; or, which this batch cannot tell apart, '.join(causes[:4])}", fits[0][1])


def _alternatives(batch: Batch, declared: _Estimate) -> Iterator[tuple[str, str, _Estimate]]:
    replace = dataclasses.replace
    if None in declared.rewards:
        zeros: list[float | None] = [reward or 0.0 for reward in declared.rewards]
        advice = "Leave unscored rows out of the statistics, with advantage 0."
        yield "an unscored row is counted as reward 0", advice, replace(declared, rewards=zeros)
    raw = [sample.raw_reward for sample in batch.samples]
    yield "they follow from the unshaped rewards", "Shape the rewards first.", replace(declared, rewards=raw)

    places, count = range(len(batch.samples)), len(batch.groups)
    size = max(1, len(places) // count)
    rank_of = {sample.id: rank for rank, share in enumerate(batch.shares) for sample in share.samples}
    for how, groups in (
        (f"a baseline spans several prompts (consecutive blocks of {size} rows)", [at // size for at in places]),
        (f"a baseline spans several prompts (rows {count} apart)", [at % count for at in places]),
        ("a baseline spans several prompts (the whole batch)", [0 for _ in places]),
        (
            "each worker takes a baseline over its own part of a group",
            [s.group * len(batch.shares) + rank_of[s.id] for s in batch.samples],
        ),
    ):
        yield how, _GROUPING, replace(declared, groups=groups)

    advice = "Make the estimator the declared one, or declare the one that you mean."
    was = f"declared is baseline `{declared.baseline}`, std `{declared.std}`"
    for baseline in BASELINES:
        for std in DEVIATIONS:
            yield (
                f"they are those of baseline `{baseline}`, std `{std}` ({was})",
                advice,
                replace(declared, baseline=baseline, std=std),
            )
    yield "epsilon is added to the variance, inside the root", advice, replace(declared, eps_inside_root=True)
    for eps in COMMON_EPSILONS:
        yield (
            f"the deviation's epsilon is {eps:g} for the declared {declared.eps:g}",
            advice,
            replace(declared, eps=eps),
        )
