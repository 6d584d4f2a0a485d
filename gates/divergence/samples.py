"""The stages up to the log-probabilities. Samples are matched by content, as workers and trainers order them freely."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from rlqual.evidence import Batch, Floats, Segment, Step, Timeline, Trajectory, joined
from rlqual.gates.chain.signal import is_mixed
from rlqual.gates.divergence.difference import Difference, Excuse, absolute_gaps, rounding_if, value_key
from rlqual.gates.phrases import some, token_difference
from rlqual.reference.tolerances import epsilon

REWARD_ROUNDING = 4 * epsilon("float32")
ADVANTAGE_ROUNDING = 1e-5
FLAT_RESIDUE = 0.5  # what dividing a rounding error by little more than eps can leave

_ROW_LOGPROBS = (
    ("logprobs", "logprobs", "trainer's"),
    ("old_logprobs", "logprobs", "old"),
    ("ref_logprobs", "reference", "KL reference model's"),
)


class DataOrder:
    """The first run's prompts over all its rollouts, read only once the second draws others."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    @cached_property
    def first_rollouts(self) -> dict[tuple[str, ...], int]:
        return {tuple(sorted(batch.prompt_ids)): batch.index for batch in reversed(self._timeline.batches)}

    @cached_property
    def over_samples(self) -> bool:
        return any(map(_skips_groups, self._timeline.batches))


def batch_differences(
    ours: list[Batch], theirs: list[Batch], order: DataOrder, tolerance: float, partial: bool
) -> Iterator[Difference]:
    one, other = ([sample for batch in side for sample in batch.samples] for side in (ours, theirs))
    drawn, other_drawn = Counter(map(_content, one)), Counter(map(_content, other))
    if len(ours) != len(theirs):
        again = "it samples again, where the other goes on with its stored rollout batch"
        detail = again if len(theirs) > len(ours) else "it draws no new rollout batch"
        yield Difference("prompts", "resampling", detail, Excuse.LAYOUT if ours and theirs else Excuse.NONE)
    if not (ours and theirs):
        return
    if prompts := _prompt_difference(ours, theirs, order, partial or drawn == other_drawn):
        yield prompts if len(ours) == len(theirs) else replace(prompts, topic="resampling")
    if drawn != other_drawn:
        unequal = max((drawn - other_drawn).total(), (other_drawn - drawn).total())
        counts = len(one) if len(one) == len(other) else f"{len(one)} and {len(other)}"
        yield Difference("rollouts", "rollouts", f"the rollouts differ in {unequal} of {counts} samples")
        return
    if [(_content(s), s.text) for s in one] != [(_content(s), s.text) for s in other]:
        yield Difference("rollouts", "rollouts", "the rollouts differ in their order or their text", Excuse.LAYOUT)
    yield from _score_differences(ours, theirs, tolerance)
    for stage, field in (("rewards", "reward"), ("advantages", "advantage")):
        if repr([getattr(s, field) for s in one]) != repr([getattr(s, field) for s in other]):
            yield Difference(stage, stage, f"the {stage} differ from sample to sample", Excuse.LAYOUT)


def drew_alike(found: list[Difference]) -> bool:
    """Whether two batches with these differences hold the same samples and rewards."""
    return all(own.excuse is Excuse.LAYOUT for own in found if own.stage in ("prompts", "rollouts", "rewards"))


def row_differences(one: Step, other: Step, tolerance: float, partial: bool) -> Iterator[Difference]:
    """Values are matched over the tokens that both train on; one that only a side trains on shows in the gradient."""
    ours, theirs = _rows_by_tokens(one), _rows_by_tokens(other)
    rows, other_rows = ([(s.tokens.tobytes(), s.trained.tobytes()) for s in step.segments] for step in (one, other))
    if (alone := ours.keys() - theirs.keys()) and theirs.keys() - ours.keys():
        detail = f"{len(alone)} of {len(ours)} sequences reach the loss as other tokens"
        yield Difference("logprobs", "rows", detail)
    elif rows != other_rows:
        excuse = Excuse.CHANCE if partial else Excuse.LAYOUT  # with no probes, only this shows another mask
        yield Difference("logprobs", "rows", "other rows reach the loss, or in another order", excuse)
    pairs = [pair for tokens, own in ours.items() for pair in zip(own, theirs.get(tokens, []), strict=False)]
    given = [(a.advantage, b.advantage) for a, b in pairs if a.advantage is not None and b.advantage is not None]
    values, other_values = np.array(given, dtype=float).reshape(-1, 2).T
    flat = (abs(values) < FLAT_RESIDUE) & (abs(other_values) < FLAT_RESIDUE) & (values * other_values == 0)
    allowed = ADVANTAGE_ROUNDING * abs(values).max(initial=0) + flat * FLAT_RESIDUE
    yield from _value_differences("advantages", values, other_values, allowed)
    if any(value_key(a.token_advantages) != value_key(b.token_advantages) for a, b in pairs):
        shared = (_at_shared_tokens(a, b, "token_advantages") for a, b in pairs)
        along, other_along = map(joined, zip(*shared, strict=True))
        yield from _value_differences("advantages", along, other_along, ADVANTAGE_ROUNDING * abs(along))
    for field, topic, whose in _ROW_LOGPROBS:
        bits, other_bits = ([value_key(getattr(row, field)) for row in step.segments] for step in (one, other))
        if bits != other_bits:
            matched = (_at_shared_tokens(segment, twin, field) for segment, twin in pairs)
            yield from _logprob_differences(topic, whose, matched, tolerance)
            yield Difference("logprobs", topic, f"the {whose} log-probabilities differ", Excuse.LAYOUT)


def _prompt_difference(ours: list[Batch], theirs: list[Batch], order: DataOrder, any_order: bool) -> Difference | None:
    one, other = ([group[0] for batch in side for group in batch.groups.values()] for side in (ours, theirs))
    ids, other_ids = ([sample.prompt_id for sample in side] for side in (one, other))
    tokens, other_tokens = ([s.prompt.tobytes() or s.prompt_id.encode() for s in side] for side in (one, other))
    if ids == other_ids:
        for at, name in enumerate(ids):
            if tokens[at] != other_tokens[at]:
                difference = token_difference(other[at].prompt.tolist(), one[at].prompt.tolist())
                return Difference("prompts", "rollouts", f"prompt {name} reaches it as other tokens: {difference}")
        return None
    detail = f"it trains on the prompts {some(other_ids)} in place of {some(ids)}"
    if sorted(ids) == sorted(other_ids) or sorted(tokens) == sorted(other_tokens):
        excuse = Excuse.LAYOUT if any_order or tokens == other_tokens else Excuse.CHANCE
        return Difference("prompts", "prompts", f"{detail}, which are the same in another order", excuse)
    detail = f"other prompts are drawn: {detail}"
    earlier = order.first_rollouts.get(tuple(sorted(other_ids)))
    if earlier is not None and earlier < ours[0].index:
        detail += f", which replays the data order of rollout {earlier}"
    elif order.over_samples or any(map(_skips_groups, theirs)):
        return Difference("prompts", "prompts", detail)
    return Difference("prompts", "prompts", detail, Excuse.NONE)


def _skips_groups(batch: Batch) -> bool:
    """Gaps in the groups' numbers show over-sampling, where the sampler's luck decides which prompts stay."""
    return bool(batch.groups) and max(batch.groups) - min(batch.groups) >= len(batch.groups)


def _score_differences(ours: list[Batch], theirs: list[Batch], tolerance: float) -> Iterator[Difference]:
    """Of two sides that drew the same samples."""
    one, other = _by_content(ours), _by_content(theirs)
    rewards, other_rewards = (np.array([s.reward for s, _ in side], dtype=float) for side in (one, other))
    yield from _value_differences("rewards", rewards, other_rewards, REWARD_ROUNDING * abs(rewards))
    if all(sample.advantage is not None for sample, _ in one + other):
        values, other_values = (np.array([s.advantage for s, _ in side], dtype=float) for side in (one, other))
        flat = np.array([not mixed and bool(sample.reward) for sample, mixed in one]) & (abs(values) < FLAT_RESIDUE)
        allowed = ADVANTAGE_ROUNDING * abs(values).max(initial=0) + flat * FLAT_RESIDUE
        yield from _value_differences("advantages", values, other_values, allowed)
    both = ((a.logprobs, b.logprobs) for (a, _), (b, _) in zip(one, other, strict=True))
    matched = ((a[: len(b)], b[: len(a)]) for a, b in both if a is not None and b is not None)
    yield from _logprob_differences("sampler", "sampler's", matched, tolerance)


def _content(sample: Trajectory) -> tuple[bytes, bytes]:
    """Some trainers save texts alone."""
    if len(sample.completion):
        return sample.prompt.tobytes(), sample.completion.tobytes()
    return sample.prompt.tobytes() or sample.prompt_id.encode(), ascii(sample.text or "").encode()


def _by_content(batches: list[Batch]) -> list[tuple[Trajectory, bool]]:
    """Each with whether its group is mixed."""
    groups = [(group, is_mixed(group)) for batch in batches for group in batch.groups.values()]
    samples = [(sample, mixed) for group, mixed in groups for sample in group]
    return sorted(samples, key=lambda pair: (_content(pair[0]), pair[0].reward or 0, pair[0].advantage or 0))


def _rows_by_tokens(step: Step) -> dict[bytes, list[Segment]]:
    rows = defaultdict(list)
    for segment in sorted(step.trained_rows, key=lambda segment: (segment.advantage or 0, segment.sample)):
        rows[segment.tokens.tobytes()].append(segment)
    return rows


def _at_shared_tokens(segment: Segment, twin: Segment, field: str) -> tuple[Floats, Floats]:
    ours, theirs = getattr(segment, field), getattr(twin, field)
    if ours is None or theirs is None:
        return np.zeros(0), np.zeros(0)
    _, here, there = np.intersect1d(segment.trained[: len(ours)], twin.trained[: len(theirs)], return_indices=True)
    return ours[here], theirs[there]


def _value_differences(stage: str, one: Floats, other: Floats, allowed: Floats) -> Iterator[Difference]:
    gaps = absolute_gaps(one, other)
    real = gaps > np.nan_to_num(allowed, posinf=0)
    if real.any():
        gaps = np.where(real, gaps, 0)
    if gaps.any():
        at = np.argmax(gaps)
        detail = f"the {stage} differ in {np.count_nonzero(gaps)} of {len(gaps)} samples"
        detail += f", by as much as {one[at]:.8g} against {other[at]:.8g}"
        yield Difference(stage, stage, detail, rounding_if(not real.any()))


def _logprob_differences(
    topic: str, whose: str, matched: Iterable[tuple[ArrayLike, ArrayLike]], tolerance: float
) -> Iterator[Difference]:
    if gap := max((float(absolute_gaps(*pair).max(initial=0)) for pair in matched), default=0.0):
        detail = f"the {whose} log-probabilities differ by up to {gap:.2g} nats"
        if tolerance:
            detail += f" (rounding: {tolerance:.2g})"
        yield Difference("logprobs", topic, detail, rounding_if(gap <= tolerance))
