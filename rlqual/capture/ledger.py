"""Tells from its tokens which sample a row is, so that no trainer has to carry sample ids along."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from rlqual.evidence.records import Sample

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Line:
    tokens: list[int]  # from the prompt's start; the end may be padded, or trimmed where it is masked
    trained: list[int]  # the tokens that the loss keeps
    advantage: float | None = None

    @classmethod
    def of(cls, sample: Sample, mask_truncated: bool = False) -> "Line":
        masked = mask_truncated and sample.finish == "length"
        return cls(sample.prompt_tokens + sample.tokens, [] if masked else sample.tokens, sample.advantage)

    def begins_like(self, other: "Line") -> bool:
        shared = min(len(self.tokens), len(other.tokens))
        return self.tokens[:shared] == other.tokens[:shared]


def lines_of(
    input_ids: Tensor, attention_mask: Tensor, loss_mask: Tensor, advantages: list[float] | None
) -> list[Line]:
    starts = attention_mask.bool().int().argmax(1).tolist()
    tails = input_ids[:, input_ids.shape[1] - loss_mask.shape[1] :]
    return [
        Line(
            input_ids[row, start:].tolist(),
            tails[row][loss_mask[row].bool()].tolist(),
            advantages[row] if advantages else None,
        )
        for row, start in enumerate(starts)
    ]


def assign(
    lines: Sequence[Line], known: Mapping[Key, Line], uses: Counter[Key], *, in_order: bool = False
) -> list[Key]:
    """Each line's key in `known`, counted in `uses`.

    Equal samples are taken in turn. A line that equals none gets the likest of those left, for the gates to compare
    it with; if `in_order`, that is the one in its own place.
    """
    keys = list(known)
    found: dict[int, Key] = {}

    def take(place: int, key: Key) -> None:
        found[place] = key
        uses[key] += 1

    def fit(place: int, key: Key) -> tuple[object, ...]:
        line, other = lines[place], known[key]
        same_place = in_order and keys[place : place + 1] == [key]
        return line.trained == other.trained, -uses[key], same_place, line.advantage == other.advantage

    def resemblance(place: int, key: Key) -> tuple[object, ...]:
        return -uses[key], *fit(place, key), _shared_start(lines[place].tokens, known[key].tokens)

    for place, line in enumerate(lines):
        if same := [key for key in keys if line.begins_like(known[key])]:
            take(place, max((fit(place, key), -at, key) for at, key in enumerate(same))[2])
    for place in range(len(lines)):
        if place not in found:
            take(place, max((resemblance(place, key), -at, key) for at, key in enumerate(keys))[2])
    return [found[place] for place in range(len(lines))]


def _shared_start(one: list[int], other: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
