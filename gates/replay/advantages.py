"""advantage-replay: advantages follow from rewards by the declared estimator."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.views import Batch
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.wording import some
from rlqual.reference.advantages import BASELINES, DEVIATIONS, centred_and_divisors
from rlqual.reference.tolerances import epsilon

ROUNDING = 4 * epsilon("float32")  # of a reward, in the trainer's mean and deviation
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
        return values, rounding * (1 + abs(values) * (self.std != "none")) + ROUNDING * abs(values)

    def gives(self, recorded: Floats) -> bool:
        values, tolerances = self.values_and_tolerances()
        return bool((abs(recorded - values) <= tolerances).all())


def advantage_replay(case: Case) -> None:
    objective = case.declared.objective
    if objective.baseline not in BASELINES or objective.std not in DEVIATIONS:
        raise Unmeasured(
            f"there is no reference for the estimator (baseline {objective.baseline}, std {objective.std})"
        )
    for _, batch in case.all_batches():
        rewards = [sample.reward for sample in batch.samples]
        if not all(math.isfinite(reward or 0) for reward in rewards):
            raise Unmeasured(f"a reward of rollout {batch.index} is not finite")
        if batch.samples and all(sample.advantage is not None for sample in batch.samples):
            groups = [sample.group for sample in batch.samples]
            _check_batch(
                case, batch, _Estimate(rewards, groups, str(objective.baseline), str(objective.std), objective.std_eps)
            )
    if not case.measured.get("samples"):
        raise Unmeasured("no advantage was recorded")
    for timeline, step in case.all_steps():
        for row in step.rows:
            sample = timeline.sample_of(row)
            if sample is None or sample.advantage is None or row.advantage is None:
                continue
            if not math.isclose(row.advantage, sample.advantage, rel_tol=ROUNDING, abs_tol=1e-30):
                cause = (
                    f"sample {sample.id} reaches the loss with the advantage {row.advantage:.6g}, and its own "
                    f"is {sample.advantage:.6g}"
                )
                raise Failed(step, cause, "Keep advantages in float32, unchanged, and reorder them with their rows.")
    if not case.measured["nonzero"]:
        case.did_not_arise("the estimator's formula: every advantage is 0")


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
    case.largest("largest_gap", gaps[values != 0].max(initial=0))
    case.largest("tolerance", tolerances[values != 0].max(initial=0))
    if (gaps <= tolerances).all():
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
    for eps in (0.0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2):
        yield (
            f"the deviation's epsilon is {eps:g} for the declared {declared.eps:g}",
            advice,
            replace(declared, eps=eps),
        )
