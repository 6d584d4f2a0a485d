"""advantage-replay, where the files do not say which estimator made the advantages."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.declaration import CRITIC, Estimator
from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Batch
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.reference.advantages import centred_and_divisors
from rlqual.reference.tolerances import epsilon

ROUNDING = 4 * epsilon("float32")
STD_EPS = 1e-6
WHITENING_EPS = 1e-8


@dataclass(frozen=True)
class Expected:
    values: Floats
    tolerances: Floats

    def misses(self, recorded: Floats) -> list[int]:
        return [int(at) for at in np.flatnonzero(~(abs(recorded - self.values) <= self.tolerances))]


def normalised(samples: list[Sample], groups: list[int], estimator: Estimator, by_episode: bool = False) -> Expected:
    """The tolerance covers what rounding leaves of equal rewards, once that is divided by little more than eps."""
    rewards = np.array([sample.reward or 0.0 for sample in samples])
    if estimator.baseline == "none":
        return Expected(rewards, ROUNDING * abs(rewards))
    episodes = [s.episode if by_episode else None for s in samples]
    first: dict[tuple[int, int], int] = {}
    counted = [at if e is None else first.setdefault((groups[at], e), at) for at, e in enumerate(episodes)]
    once = [sample.reward if counted[at] == at else None for at, sample in enumerate(samples)]
    std = str(estimator.std)
    centred, divisors = (part[counted] for part in centred_and_divisors(once, groups, "group_mean", std, STD_EPS))
    largest = np.zeros(len(samples))
    group_of = np.unique(groups, return_inverse=True)[1]
    np.maximum.at(largest, group_of, abs(rewards))
    values = centred / divisors
    return Expected(values, ROUNDING * (largest[group_of] / divisors * (1 + abs(values)) + abs(values)))


def advantage_replay(case: Case) -> None:
    estimator, doubt = case.declared.estimator, None
    for timeline, step in case.all_steps():
        batch = timeline.batch(step.index)
        if estimator.baseline in (None, CRITIC) or batch is None or not step.rows:
            continue
        complete = _complete(batch, step.rows)
        case.cover("trained batches", recorded=1, compared=complete)
        if not complete:
            case.could_not_look("a trained batch lacks some of its rollout's rewards or advantages")
            continue
        try:
            _check(case, estimator, batch, sorted(step.rows, key=lambda row: row.sample))
        except Unmeasured as reason:
            doubt = doubt or reason
    if doubt:
        raise doubt
    if not case.measured.get("samples"):
        raise case.unrecorded("advantage-replay")
    if not case.measured["nonzero"]:
        raise Unmeasured("every advantage is 0 but for rounding, which any estimator gives")


def _complete(batch: Batch, rows: list[TrainedRow]) -> bool:
    known = all(s.advantage is not None and s.reward is not None and math.isfinite(s.reward) for s in batch.samples)
    return known and len(rows) == len(batch.samples) and all(row.advantage is not None for row in rows if row.trained)


def _check(case: Case, estimator: Estimator, batch: Batch, rows: list[TrainedRow]) -> None:
    samples = batch.samples
    stored = np.array([sample.advantage for sample in samples], dtype=float)
    expected = _by_group(samples, estimator, stored)
    case.count("samples", len(samples))
    case.count("nonzero", int(np.count_nonzero(expected.values)))
    for at in np.flatnonzero(expected.values):
        case.within("largest_gap", abs(stored[at] - expected.values[at]), "tolerance", expected.tolerances[at])
    problem = _first_miss(samples, rows, estimator)
    if not problem:
        return

    flags = next(
        (name for name, other in case.declared.estimator_flags.items() if not _first_miss(samples, rows, other)), ""
    )
    if flags and "estimator" not in case.declared.assumed:
        raise Failed(batch, f"{problem}; they are those of {flags}", "Check that the flags reach the trainer.")
    if flags:
        raise Unmeasured(f"the advantages are those of {flags}, which no file records. If that was meant, pass it here")
    unseen = any(sample.second_hand for sample in samples)
    if unseen:
        raise Unmeasured(
            f"in rollout {batch.index} {problem}, but the trained batch may hold other rewards than those that were "
            "normalised; save the rollouts too"
        )
    for cause, advice in _known_faults(samples, estimator, stored, expected):
        raise Failed(batch, f"{problem}: {cause}", advice)
    if not expected.misses(stored):
        raise Failed(
            batch, problem, "Reorder advantages with their rows; for a hook, pass --advantage-estimator custom."
        )
    if "estimator" not in case.declared.assumed:
        raise Failed(batch, f"{problem}; no known estimator reproduces them", "Compare the code with the formula.")
    raise Unmeasured(
        f"in rollout {batch.index} {problem}. No known flag explains that; a custom reward hook would. If the run "
        "had none, pass --advantage-estimator grpo, which makes this a failure"
    )


def _by_group(samples: list[Sample], estimator: Estimator, stored: Floats) -> Expected:
    """Trainers differ on whether the parts of one episode count once."""
    groups = [sample.group for sample in samples]
    each = normalised(samples, groups, estimator)
    if not each.misses(stored):
        return each
    once = normalised(samples, groups, estimator, by_episode=True)
    return each if once.misses(stored) else once


def _first_miss(samples: list[Sample], rows: list[TrainedRow], estimator: Estimator) -> str:
    stored = np.array([sample.advantage for sample in samples], dtype=float)
    expected = _by_group(samples, estimator, stored)
    for at in expected.misses(stored):
        which = f"group {samples[at].group}, sample {samples[at].id}"
        return f"{which} has the advantage {stored[at]:.6g} for {expected.values[at]:.6g}"
    final = _whitened(stored, rows) if estimator.whitened else Expected(stored, ROUNDING * abs(stored))
    for at in final.misses(np.array([row.advantage for row in rows], dtype=float)):
        if rows[at].trained:
            found, meant = rows[at].advantage, final.values[at]
            return (
                f"sample {rows[at].sample} reaches the loss with the advantage {found:.6g}, and its own is {meant:.6g}"
            )
    return ""


def _whitened(values: Floats, rows: list[TrainedRow]) -> Expected:
    lengths = np.array([len(row.trained) for row in rows], dtype=float)
    mean = values @ lengths / lengths.sum()
    variance = (values - mean) ** 2 @ lengths / max(lengths.sum() - 1, 1)
    deviation = np.sqrt(variance + WHITENING_EPS)
    whitened, size = (values - mean) / deviation, abs(values).max() / deviation
    return Expected(whitened, 16 * ROUNDING * (size + abs(whitened) * (1 + size**2)))  # float32 sums of squares


def _known_faults(
    samples: list[Sample], estimator: Estimator, stored: Floats, expected: Expected
) -> Iterator[tuple[str, str]]:
    if not expected.misses(stored):
        return
    if not expected.misses(-stored):
        yield "their sign is flipped", "Subtract the baseline from the reward."
    count = len({sample.group for sample in samples})
    places = range(len(samples))
    for how, groups in (
        ("the whole batch", [0 for _ in places]),
        ("consecutive blocks of rows", [at // max(1, len(places) // count) for at in places]),
        (f"rows {count} apart", [at % count for at in places]),
    ):
        for std in ("group_sample", "none"):
            if not normalised(samples, groups, dataclasses.replace(estimator, std=std)).misses(stored):
                yield (
                    f"a baseline spans several prompts ({how})",
                    "Take each baseline by group id, or keep every group whole, in order and of the same size.",
                )
    order = np.argsort(expected.values)
    if not Expected(expected.values[order], expected.tolerances[order]).misses(np.sort(stored)):
        yield "they belong to other rows", "Reorder the advantages whenever the rows are reordered."
