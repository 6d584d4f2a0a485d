"""The stages up to the log-probabilities. Samples are matched by content, as workers and trainers order them freely."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Batch, Step
from rlqual.gates.chain.signal import is_mixed
from rlqual.gates.phrases import some, token_difference
from rlqual.graddiff.gaps import Gap, absolute_gaps
from rlqual.graddiff.members import Member
from rlqual.reference.tolerances import epsilon

REWARD_ROUNDING = 4 * epsilon("float32")
ADVANTAGE_ROUNDING = 1e-5
FLAT_RESIDUE = 0.5  # what dividing a rounding error by little more than eps can leave


def prompt_gaps(ours: list[Batch], theirs: list[Batch]) -> Iterator[Gap]:
    one, other = ([group[0] for batch in batches for group in batch.groups.values()] for batches in (ours, theirs))
    tokens, other_tokens = ([sample.prompt_tokens for sample in side] for side in (one, other))
    if tokens == other_tokens:
        return
    ids, other_ids = ([sample.prompt_id for sample in side] for side in (one, other))
    if sorted(tokens) == sorted(other_tokens):
        if _drawn(ours) != _drawn(theirs):
            yield Gap("prompts", "the same prompts come in another order")
    elif ids == other_ids:
        at = next(at for at in range(len(ids)) if tokens[at] != other_tokens[at])
        difference = token_difference(other_tokens[at], tokens[at])
        yield Gap("prompts", f"prompt {ids[at]} reaches the second as other tokens: {difference}")
    else:
        yield Gap(
            "prompts",
            f"the first draws {len(ids)} ({some(ids, 3)}), the second {len(other_ids)} ({some(other_ids, 3)})",
        )


def weight_gaps(one: Member, other: Member) -> Iterator[Gap]:
    """By digest and not by name, which a wrapper changes."""
    if one.start and other.start:
        ours, theirs = one.start.state.weights, other.start.state.weights
        shared = set(ours.values()) & set(theirs.values())
        if odd := {name for side in (ours, theirs) for name, digest in side.items() if digest not in shared}:
            yield Gap("weights", f"{len(odd)} of {len(ours | theirs)} initial tensors differ ({some(sorted(odd), 2)})")
        elif ours.keys() == theirs.keys() and ours != theirs:
            yield Gap("weights", "the same initial tensors lie under other names")


def sample_gaps(ours: list[Batch], theirs: list[Batch], tolerance: float) -> Iterator[Gap]:
    drawn, other_drawn = _drawn(ours), _drawn(theirs)
    if drawn != other_drawn:
        count, other_count = drawn.total(), other_drawn.total()
        differ = f"{(drawn - other_drawn).total()} of {count} samples differ"
        yield Gap("rollouts", differ if count == other_count else f"{count} samples against {other_count}")
        return
    one, other = _ordered(ours), _ordered(theirs)
    rewards, other_rewards = (np.array([s.reward for s, _ in side], dtype=float) for side in (one, other))
    yield from _value_gaps("rewards", rewards, other_rewards, REWARD_ROUNDING * abs(rewards))
    if all(sample.advantage is not None for sample, _ in one + other):
        values, other_values = (np.array([s.advantage for s, _ in side], dtype=float) for side in (one, other))
        residue = np.array([not mixed and bool(sample.reward) for sample, mixed in one]) * FLAT_RESIDUE
        allowed = ADVANTAGE_ROUNDING * abs(values).max(initial=0) + residue * (abs(values) < FLAT_RESIDUE)
        yield from _value_gaps("advantages", values, other_values, allowed)
    both = [(a.logprobs, b.logprobs) for (a, _), (b, _) in zip(one, other, strict=True) if a.logprobs and b.logprobs]
    yield from _logprob_gaps("sampler's", [pair for a, b in both for pair in zip(a, b, strict=False)], tolerance)


def row_gaps(one: Step, other: Step, tolerance: float) -> Iterator[Gap]:
    """Over the tokens that both train on; one that only a side trains on shows in the gradient."""
    ours, theirs = _rows_by_tokens(one), _rows_by_tokens(other)
    pairs = [pair for tokens, rows in ours.items() for pair in zip(rows, theirs.get(tokens, []), strict=False)]
    given = [(a.advantage, b.advantage) for a, b in pairs if a.advantage is not None and b.advantage is not None]
    values, other_values = np.array(given, dtype=float).reshape(-1, 2).T
    flat = (abs(values) < FLAT_RESIDUE) & (abs(other_values) < FLAT_RESIDUE) & (values * other_values == 0)
    allowed = ADVANTAGE_ROUNDING * abs(values).max(initial=0) + flat * FLAT_RESIDUE
    yield from _value_gaps("advantages", values, other_values, allowed)
    if ours.keys() - theirs.keys() and theirs.keys() - ours.keys():
        yield Gap(
            "logprobs", f"{len(ours.keys() - theirs.keys())} of {len(ours)} sequences reach the loss as other tokens"
        )
    for field, whose in (("logprobs", "trainer's"), ("old_logprobs", "old"), ("ref_logprobs", "KL reference's")):
        shared = []
        for row, twin in pairs:
            at = dict(zip(twin.trained, getattr(twin, field) or [], strict=False))
            own = zip(row.trained, getattr(row, field) or [], strict=False)
            shared += [(value, at[position]) for position, value in own if position in at]
        yield from _logprob_gaps(whose, shared, tolerance)


def _drawn(batches: list[Batch]) -> Counter[tuple[tuple[int, ...], tuple[int, ...]]]:
    return Counter((tuple(s.prompt_tokens), tuple(s.tokens)) for batch in batches for s in batch.samples)


def _ordered(batches: list[Batch]) -> list[tuple[Sample, bool]]:
    """Each with whether its group is mixed."""
    samples = [(s, mixed) for b in batches for group in b.groups.values() for mixed in [is_mixed(group)] for s in group]
    return sorted(samples, key=lambda p: (p[0].prompt_tokens, p[0].tokens, p[0].reward or 0, p[0].advantage or 0))


def _rows_by_tokens(step: Step) -> dict[tuple[int, ...], list[TrainedRow]]:
    rows: dict[tuple[int, ...], list[TrainedRow]] = {}
    for row in sorted((row for row in step.rows if row.trained), key=lambda row: (row.advantage or 0, row.sample)):
        rows.setdefault(tuple(row.tokens), []).append(row)
    return rows


def _value_gaps(stage: str, one: np.ndarray, other: np.ndarray, allowed: np.ndarray) -> Iterator[Gap]:
    gaps = absolute_gaps(one, other)
    real = gaps > np.nan_to_num(allowed, posinf=0)
    if gaps.any():
        at = int(np.argmax(np.where(real, gaps, 0) if real.any() else gaps))
        count = np.count_nonzero(real if real.any() else gaps)
        detail = f"{count} of {len(gaps)} differ, by as much as {one[at]:.8g} against {other[at]:.8g}"
        yield Gap(stage, detail, rounding=not real.any())


def _logprob_gaps(whose: str, pairs: list[tuple[float, float]], tolerance: float) -> Iterator[Gap]:
    one, other = np.array(pairs, dtype=float).reshape(-1, 2).T
    if gap := float(absolute_gaps(one, other).max(initial=0)):
        detail = f"the {whose} differ by up to {gap:.2g} nats (rounding: {tolerance:.2g})"
        yield Gap("logprobs", detail, rounding=gap <= tolerance)
