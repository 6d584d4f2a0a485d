"""All that `rlqual graddiff` finds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlqual.evidence.codec import DamagedEvidence
from rlqual.gates.phrases import short, some
from rlqual.graddiff.aggregation import InEffect, in_effect
from rlqual.graddiff.learning import Learning, compare_learning
from rlqual.graddiff.members import Member, differing_settings, line_up
from rlqual.graddiff.parting import Parting, Walk, walk
from rlqual.graddiff.shared_probes import Layer, by_layer, shared_tensors


@dataclass(frozen=True)
class Gradients:
    update: int
    same_samples: bool
    layers: list[Layer]


@dataclass(frozen=True)
class Pair:
    arms: tuple[str, str]
    settings: dict[str, tuple[Any, Any]]
    same_prompts: bool | None
    prompts: str
    walk: Walk
    gradients: Gradients | None
    aggregations: tuple[InEffect, InEffect]
    problems: list[str]  # why "no difference" cannot be said
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self)
        walked, real = document.pop("walk"), self.walk.real
        aggregations = [{**own.pop("found"), **own} for own in document.pop("aggregations")]
        return {
            "arms": document.pop("arms"),
            "first_difference": real and real.stage,
            "update": real and real.update,
            "detail": real and real.detail,
            "first_rounding": walked["rounding"],
            "updates_alike": self.walk.updates,
            "aggregations": aggregations,
            **document,
        }


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    learning: list[Learning]
    notes: list[str]

    @property
    def first(self) -> Parting | None:
        return min((pair.walk.real for pair in self.pairs if pair.walk.real), key=lambda p: p.earliness, default=None)

    @property
    def conclusive(self) -> bool:
        return not any(pair.problems for pair in self.pairs)

    def to_json(self) -> dict[str, Any]:
        return {
            "first_difference": self.first and self.first.stage,
            "update": self.first and self.first.update,
            "conclusive": self.conclusive,
            "pairs": [pair.to_json() for pair in self.pairs],
            "learning": [dataclasses.asdict(learning) for learning in self.learning],
            "notes": self.notes,
        }


def compare_runs(folders: Sequence[Path], arms: tuple[str, str] | None = None, window: int | None = None) -> Comparison:
    lineup = line_up(folders, arms)
    try:
        with np.errstate(all="ignore"):
            pairs = [_compare(*pair) for pair in lineup.pairs]
            learning = [found for contest in lineup.contests if (found := compare_learning(*contest, window))]
    except (ValueError, LookupError, ArithmeticError) as error:  # lengths or names that do not fit together
        message = f"{some(folders)}: the records contradict each other ({error}). `rlqual audit` names damaged files."
        raise DamagedEvidence(message) from error
    return Comparison(pairs, learning, lineup.notes)


def _compare(one: Member, other: Member) -> Pair:
    walked = walk(one, other)
    problems = [f"{m.label} has damaged evidence: {some(m.arm.damage, 2)}" for m in (one, other) if m.arm.damage]
    counts = [len(member.timeline.steps) for member in (one, other)]
    if not walked.real:
        broken = [
            (m, count)
            for m, count in zip((one, other), counts, strict=True)
            if not (count and m.arm.continuous.finished)
        ]
        problems += [f"{member.label} did not finish: it recorded {count} updates" for member, count in broken]
        pairs = zip(one.timeline.steps, other.timeline.steps, strict=False)
        if blind := [step.index for step, twin in pairs if not shared_tensors(step, twin)]:
            problems.append(f"the arms share no probe in update {some(blind)}, so its gradient and step are unseen")
    notes = [f"They have {counts[0]} and {counts[1]} updates; only those of both count."] * (counts[0] != counts[1])
    return Pair(
        (one.label, other.label),
        differing_settings(one, other),
        *_pinned_prompts(one, other),
        walked,
        _gradients(one, other, walked.real),
        (in_effect(one), in_effect(other)),
        problems,
        notes,
    )


def _pinned_prompts(one: Member, other: Member) -> tuple[bool | None, str]:
    """A script's run holds the tokens of only those rows that it reaches."""
    encoded, other_encoded = one.inputs.prompt_tokens, other.inputs.prompt_tokens
    for key in ("packet", "data"):
        digest = one.inputs.hashes.get(key)
        if digest and digest == other.inputs.hashes.get(key):
            alike = all(tokens == other_encoded.get(name, tokens) for name, tokens in encoded.items())
            return alike, f"both pin the same {key} ({short(digest)})" + ", but encode it differently" * (not alike)
    ours, theirs = ({tuple(tokens) for tokens in side.values()} for side in (encoded, other_encoded))
    if not (ours and theirs):
        return None, "a side pins none, so only those that were drawn are compared"
    if ours == theirs:
        return True, f"both pin the same {len(ours)} prompts, token for token, though under different hashes"
    counts = f"{len(ours)} and {len(theirs)} are pinned, {len(ours & theirs)} of them by both"
    if (ours < theirs and one.recipe is None) or (theirs < ours and other.recipe is None):
        return None, f"all that the script reached are among the other side's: {counts}"
    return False, f"they are NOT the same: {counts}"


def _gradients(one: Member, other: Member, parting: Parting | None) -> Gradients | None:
    """In the update where the arms part, or else the nearest in which both have a gradient."""
    pairs = zip(one.timeline.steps, other.timeline.steps, strict=False)
    wanted = parting.update if parting else 1
    for step, twin in sorted(pairs, key=lambda pair: (pair[0].index != wanted, pair[0].index)):
        if step.gradient_norm and twin.gradient_norm and (tensors := shared_tensors(step, twin)):
            same = sorted(row.tokens for row in step.rows) == sorted(row.tokens for row in twin.rows)
            return Gradients(step.index, same, by_layer(tensors))
    return None
