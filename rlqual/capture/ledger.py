"""Which trajectory a segment holds, told from its tokens, so that no trainer has to carry ids along."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rlqual.evidence.codec import read_record
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.trajectories import Segment, Trajectory, begin_alike, shared_start
from rlqual.tensors.ranks import from_every_rank, rank_and_world_size

Key = tuple[int, int]  # rollout and sample
Choices = tuple[bool, list[Key]]  # whether they hold the very same tokens; and the keys, the likeliest first

_NEIGHBOURS = 16  # in the order of their tokens, on each side


class Ledger:
    """Every rank's trajectories, as a row may be trained on another rank than sampled it."""

    def __init__(self, phase_folder: Path, earlier_folder: Path | None) -> None:
        """A resumed trainer may bring an unfinished rollout back from the phase in `earlier_folder`."""
        self.samples: dict[Key, Trajectory] = {}
        self.expected: dict[Key, Segment] = {}  # where a trainer has shown the rows that it made of its samples
        self._rank, world_size = rank_and_world_size()
        self._folders = [WorkerFolder.of(phase_folder, rank) for rank in range(world_size)]
        self._earlier = [WorkerFolder.of(earlier_folder, rank) for rank in range(world_size)] if earlier_folder else []
        self.last_rollout = max(self._earlier[0].indices("rollout"), default=0) if self._earlier else 0
        self._read: set[tuple[int, int]] = set()  # rank and rollout
        self._own: set[Key] = set()
        self._uses = Counter[Key]()

    def add(self, rollout: int, samples: Iterable[Trajectory], rank: int) -> None:
        keyed = {(rollout, sample.id): sample for sample in samples}
        self.samples |= keyed
        self._own.update(keyed if rank == self._rank else ())
        self._read.add((rank, rollout))
        self.last_rollout = max(self.last_rollout, rollout)

    @property
    def latest(self) -> list[Trajectory]:
        return [sample for (rollout, _), sample in self.samples.items() if rollout == self.last_rollout]

    def sample_of(self, segment: Segment) -> Trajectory | None:
        return self.samples.get((segment.rollout, segment.sample))

    def identify(self, segments: Sequence[Segment], packed: bool, mask_truncated: bool) -> list[Segment]:
        """All ranks call it together. Packed rows lose their padding, and batches their filler rows."""
        keys = sorted(self.samples, key=lambda key: (-key[0], key not in self._own, key[1]))
        index = _Index([self.expected.get(key) or as_segment(self.samples[key], *key, mask_truncated) for key in keys])
        pairs = [(segment, index.choices(segment)) for segment in segments]
        pairs = [(one, choices) for one, choices in pairs if not (packed and _is_padding(one, choices))]
        by_rank = from_every_rank([(choices, bool(len(one.trained))) for one, choices in pairs])
        everyone, newest_first = list(chain(*by_rank)), sorted(keys, key=lambda key: (-key[0], key[1]))
        held = set(_choose([own for own, trains in everyone if trains], newest_first, self._uses.copy()))
        kept = []
        for at, ((same, own), trains) in enumerate(everyone):
            free = [key for key in own if key not in held]
            if trains or free or not same:
                kept.append(at)
                held.update(free[:1] if same and not trains else ())
        chosen = dict(zip(kept, _choose([everyone[at][0] for at in kept], newest_first, self._uses), strict=True))
        places = enumerate(pairs, sum(map(len, by_rank[: self._rank])))
        return [replace(one, rollout=chosen[at][0], sample=chosen[at][1]) for at, (one, _) in places if at in chosen]

    def catch_up(self) -> None:
        """Once every rank has written its rollouts."""
        for rank, folder in [*enumerate(self._earlier), *enumerate(self._folders)]:
            for index in folder.indices("trajectories"):
                if index <= self.last_rollout and (rank, index) not in self._read:  # another rank may be ahead
                    self.add(index, read_record(folder.record("trajectories", index), list[Trajectory]), rank)
        while self._earlier:
            folder = self._earlier.pop()
            for index in folder.indices("segments"):
                segments = read_record(folder.record("segments", index), list[Segment])
                self._uses.update((segment.rollout, segment.sample) for segment in segments)


def as_segment(sample: Trajectory, rollout: int, number: int, mask_truncated: bool = False) -> Segment:
    """As a sound trainer would train on it."""
    is_masked = mask_truncated and sample.finish == "length"
    trained = sample.sampled[:0] if is_masked else sample.sampled
    return Segment(rollout, number, sample.tokens, trained, advantage=sample.advantage)


def pair_up(segments: Sequence[Segment], known: Sequence[Segment]) -> list[tuple[int, bool]]:
    """For each segment a known one's sample, and whether their tokens are the same. In doubt they keep their order."""
    index = _Index(known)
    choices = [index.choices(segment, place) for place, segment in enumerate(segments)]
    chosen = _choose(choices, index.keys, Counter())
    return [(sample, same) for (_, sample), (same, _) in zip(chosen, choices, strict=True)]


def _choose(choices: list[Choices], everyone: list[Key], uses: Counter[Key]) -> list[Key]:
    """Equal samples are taken in turn. A segment that equals none gets the likest of those left."""
    chosen = {}
    for place in sorted(range(len(choices)), key=lambda place: not choices[place][0]):
        same, keys = choices[place]
        chosen[place] = min(keys if same else keys + everyone, key=uses.__getitem__, default=(-1, -1))
        uses[chosen[place]] += 1
    return [chosen[place] for place in range(len(choices))]


def _is_padding(segment: Segment, choices: Choices) -> bool:
    return not len(segment.trained) and (len(segment.tokens) < 2 or not choices[0])


class _Index:
    """A sound segment is found by one hash."""

    def __init__(self, known: Sequence[Segment]) -> None:
        self._known = known
        self.keys = [(segment.rollout, segment.sample) for segment in known]
        self._by_start: dict[bytes, list[int]] = defaultdict(list)
        self._by_targets: dict[bytes, list[int]] = defaultdict(list)
        for at, segment in enumerate(known):
            self._by_start[_up_to_last_target(segment)].append(at)
            self._by_targets[_targets(segment)].append(at)
        self._sorted = sorted((segment.tokens.tobytes(), at) for at, segment in enumerate(known))

    def choices(self, segment: Segment, place: int | None = None) -> Choices:
        known, tokens, targets = self._known, segment.tokens.tobytes(), _targets(segment)
        same = [
            at
            for at in self._by_start.get(_up_to_last_target(segment), [])
            if begin_alike(known[at].tokens, segment.tokens)
        ]
        same = same or [at for other, at in self._sorted if other.startswith(tokens) or tokens.startswith(other)]
        if same:
            found = [at for at in same if _targets(known[at]) == targets] or same
        else:
            middle = bisect.bisect(self._sorted, (tokens,))
            found = [at for _, at in self._sorted[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]]
            found += self._by_targets.get(targets, []) + [at for at in (place,) if at is not None and at < len(known)]

        def unlikeness(at: int) -> tuple[float, ...]:
            other = known[at]
            shared = 0 if same else shared_start(other.tokens, segment.tokens)
            gap = abs((other.advantage or 0.0) - (segment.advantage or 0.0))
            return _targets(other) != targets, at != place, gap, -shared, at

        return bool(same), [self.keys[at] for at in sorted(set(found), key=unlikeness)]


def _up_to_last_target(segment: Segment) -> bytes:
    return (segment.tokens[: segment.trained[-1] + 1] if len(segment.trained) else segment.tokens).tobytes()


def _targets(segment: Segment) -> bytes:
    return segment.tokens[segment.trained[(segment.trained >= 0) & (segment.trained < len(segment.tokens))]].tobytes()
