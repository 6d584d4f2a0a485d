"""All that `rlqual graddiff` finds."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlqual.evidence.codec import DamagedEvidence
from rlqual.gates.divergence.difference import STAGES, Difference, Excuse
from rlqual.gates.divergence.tensors import TensorPair, shared_tensors
from rlqual.gates.divergence.walk import Setups, Walk
from rlqual.gates.phrases import short, some
from rlqual.gates.probes import ProbedTensor
from rlqual.graddiff.aggregation import InEffect, in_effect
from rlqual.graddiff.members import Member, differing_settings, line_up
from rlqual.graddiff.reward_curves import Learning, compare_learning


@dataclass(frozen=True)
class Layer:
    name: str
    cosine: float | None  # None where a side has no gradient
    scale: float | None  # the second side's norm over the first's
    probes: int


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
    first: Difference | None  # that rounding does not explain
    first_rounding: Difference | None  # if it comes before that
    updates_alike: int
    gradients: Gradients | None
    aggregations: tuple[InEffect, InEffect]
    problems: list[str]  # why "no difference" cannot be said
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self)
        first, rounding = document.pop("first") or {}, document["first_rounding"]
        return document | {
            "first_difference": first.get("stage"),
            "update": first.get("update"),
            "detail": first.get("detail"),
            "first_rounding": rounding and {key: rounding[key] for key in ("stage", "update", "detail")},
            "aggregations": [{**own.pop("found"), **own} for own in document["aggregations"]],
        }


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    learning: list[Learning]
    notes: list[str]

    @property
    def first(self) -> Difference | None:
        return min((pair.first for pair in self.pairs if pair.first), key=_earliness, default=None)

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
    first, rounding, alike = _first_differences(one, other)
    problems = [f"{m.label} has damaged evidence: {some(m.arm.damage, 2)}" for m in (one, other) if m.arm.damage]
    steps, other_steps = one.timeline.steps, other.timeline.steps
    if not first:
        for member in (one, other):
            if not (member.timeline.steps and member.arm.continuous.finished):
                problems.append(f"{member.label} did not finish: it recorded {len(member.timeline.steps)} updates")
        if blind := [a.index for a, b in zip(steps, other_steps, strict=False) if not shared_tensors(a, b)]:
            problems.append(f"the arms share no probe in update {some(blind)}, so its gradient and step are unseen")
    notes = []
    if len(steps) != len(other_steps):
        notes.append(f"They have {len(steps)} and {len(other_steps)} updates; only those of both count.")
    setting = (one.label, other.label), differing_settings(one, other), *_pinned_prompts(one, other)
    gradients, aggregations = _gradients(one, other, first), (in_effect(one), in_effect(other))
    return Pair(*setting, first, rounding, alike, gradients, aggregations, problems, notes)


def _first_differences(one: Member, other: Member) -> tuple[Difference | None, Difference | None, int]:
    """The first beyond rounding, the first by rounding before it, and how many updates were alike until then."""
    rounding, alike, damaged = None, 0, one.arm.damage or other.arm.damage
    for _, group in groupby(Walk(one.timeline, other.timeline, _setups(one, other)), key=lambda item: item.update):
        items = list(group)
        for found in sorted((own for item in items for own in item.differences), key=_earliness):
            lost_file = damaged and found.topic == "resampling"
            if found.excuse is Excuse.ROUNDING:
                rounding = rounding or found
            elif not (found.excuse is Excuse.LAYOUT or found.stage == "state" or lost_file):
                return found, rounding, alike
        alike += sum(item.is_step for item in items)
    return None, rounding, alike


def _earliness(found: Difference) -> tuple[int, int, bool]:
    return found.update, STAGES.index(found.stage), found.excuse is Excuse.ROUNDING


def _setups(one: Member, other: Member) -> Setups:
    seen = [own for m in (one, other) for w in m.arm.continuous.workers for own in w.replayed_updates.values()]
    logprob_noise = max(filter(math.isfinite, (own.logprob_noise for own in seen)), default=0.0)
    gradient_noise = max(filter(math.isfinite, (own.gradient_noise for own in seen)), default=0.0)
    same_kernels = one.stack == other.stack and one.declared.deterministic and other.declared.deterministic
    return Setups((one.declared, other.declared), logprob_noise, gradient_noise, same_kernels)


def _pinned_prompts(one: Member, other: Member) -> tuple[bool | None, str]:
    """A script's run holds the tokens of only those rows that it reaches."""
    encoded, other_encoded = one.inputs.prompt_tokens, other.inputs.prompt_tokens
    for key in ("packet", "data"):
        digest = one.inputs.hashes.get(key)
        if digest and digest == other.inputs.hashes.get(key):
            alike = all(np.array_equal(tokens, other_encoded.get(name, tokens)) for name, tokens in encoded.items())
            encoding = "" if alike else ", but encode it differently"
            return alike, f"both pin the same {key} ({short(digest)}){encoding}"
    ours, theirs = (set(map(tuple, side.values())) for side in (encoded, other_encoded))
    if not (ours and theirs):
        return None, "a side pins none, so only those that were drawn are compared"
    if ours == theirs:
        return True, f"both pin the same {len(ours)} prompts, token for token, though under different hashes"
    counts = f"{len(ours)} and {len(theirs)} are pinned, {len(ours & theirs)} of them by both"
    if (ours < theirs and one.recipe is None) or (theirs < ours and other.recipe is None):
        return None, f"all that the script reached are among the other side's: {counts}"
    return False, f"they are NOT the same: {counts}"


def _gradients(one: Member, other: Member, parting: Difference | None) -> Gradients | None:
    """In the update where the arms part, or else the nearest in which both have a gradient."""
    pairs = zip(one.timeline.steps, other.timeline.steps, strict=False)
    wanted = parting.update if parting else 1
    for step, twin in sorted(pairs, key=lambda pair: (pair[0].index != wanted, pair[0].index)):
        if step.gradient_norm and twin.gradient_norm and (tensors := shared_tensors(step, twin)):
            ours, theirs = (sorted(segment.tokens.tobytes() for segment in own.segments) for own in (step, twin))
            return Gradients(step.index, ours == theirs, _by_layer(tensors))
    return None


def _by_layer(tensors: dict[str, TensorPair]) -> list[Layer]:
    """The whole model comes last."""
    layers = defaultdict(list)
    for name, pair in tensors.items():
        numbered = re.match(r"(.*?\.\d+)\.", name)
        layers[numbered[1] if numbered else name.rpartition(".")[0] or name].append(pair)
    return [*(_layer(name, pairs) for name, pairs in layers.items()), _layer("all", list(tensors.values()))]


def _layer(name: str, pairs: list[TensorPair]) -> Layer:
    """Probes give each tensor's cosine; its exact norms say how much it counts."""
    seen = [(a, b) for a, b in pairs if a.gradient.any() or b.gradient.any()]
    dot = sum(_cosine(a, b) * _norm(a) * _norm(b) for a, b in seen)
    size = math.prod(math.hypot(*(_norm(pair[side]) for pair in seen)) for side in (0, 1))
    ours, theirs = (math.hypot(*(_norm(pair[side]) for pair in pairs)) for side in (0, 1))
    cosine = float(np.clip(dot / size, -1, 1)) if size else None
    return Layer(name, cosine, theirs / ours if ours else None, sum(len(a.index) for a, _ in pairs))


def _norm(tensor: ProbedTensor) -> float:
    return tensor.record.gradient_norm or 0.0


def _cosine(one: ProbedTensor, other: ProbedTensor) -> float:
    size = float(np.linalg.norm(one.gradient) * np.linalg.norm(other.gradient))
    return float(one.gradient @ other.gradient) / size if size else 0.0
