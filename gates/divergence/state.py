"""Differences in what a resume must bring back: in a recorder's digests, or in a trainer's own checkpoints."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from rlqual.evidence import State
from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.records import ADDITIVE
from rlqual.gates.divergence.difference import Difference, Excuse
from rlqual.gates.phrases import short, some

BEYOND_KERNELS = 0.1  # relative; the order of a sum does not move a norm or a moment this far

_PARTS = {"cursor": "the data cursor", "pending": "the unfinished rollout batch"}
_DIGEST = re.compile("[0-9a-f]{64}")


def changed(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    return [name for name in {**one, **other} if one.get(name) != other.get(name)]


def are_comparable(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Not a fingerprint that adds up with one of version 1, or with a SHA-256."""
    return {ADDITIVE in mark for mark in one.values()} == {ADDITIVE in mark for mark in other.values()}


def state_differences(one: State, other: State) -> Iterator[Difference]:
    if names := changed(one.weights, other.weights):
        detail = f"the weights differ in {len(names)} of {len(one.weights)} tensors ({some(names, 1)})"
        yield Difference("state", "weights", detail)
    if names := changed(one.optimizer, other.optimizer):
        slots = {name.rpartition(":")[2] for name in names}
        kinds = {"moments": slots - {"step", "master"}, "step count": "step" in slots}
        kinds["master weights"] = "master" in slots
        what = " and ".join(kind for kind, differs in kinds.items() if differs)
        where = some(names, 1) if other.optimizer else "it is empty"
        yield Difference("state", "optimizer", f"Adam's state differs in its {what} ({where})")
    if one.reference != other.reference:
        yield Difference("state", "reference", "the KL reference model changed")
    for name in changed(one.parts, other.parts):
        what = f"the RNG state ({name})" if name.startswith("rng") else _PARTS.get(name, f"the {name}")
        detail = f"{what} differs"
        if not ("buffer " in name or _DIGEST.search(one.parts.get(name, ""))):
            detail += f": {short(other.parts.get(name))} for {short(one.parts.get(name))}"
        yield Difference("state", name, detail)


def paired_checkpoints(
    ours: list[CheckpointSummary], theirs: list[CheckpointSummary]
) -> dict[int, tuple[CheckpointSummary, CheckpointSummary]]:
    """By the update that they follow."""
    pairs = [(a, b) for a in ours for b in theirs if a.after_update is not None and a.after_update == b.after_update]
    if len(ours) == len(theirs) == 1 and None in (ours[0].after_update, theirs[0].after_update):
        pairs = [(ours[0], theirs[0])]
    elif not pairs:  # folders without numbers are told by Adam's count
        unnumbered = [(a, b) for a in ours for b in theirs if a.after_update is b.after_update is None]
        pairs = [(a, b) for a, b in unnumbered if a.steps and a.steps == b.steps]
    return {update_of(a): (a, b) for a, b in pairs if a.tensors.keys() & b.tensors.keys()}


def update_of(checkpoint: CheckpointSummary) -> int:
    if checkpoint.after_update is not None:
        return checkpoint.after_update
    return int(max(checkpoint.steps.values(), default=0))


def checkpoint_differences(
    one: CheckpointSummary, other: CheckpointSummary, same_samples: bool
) -> Iterator[Difference]:
    for name, count in one.steps.items():
        if other.steps.get(name, count) != count:
            detail = f"Adam's step count is {other.steps[name]:g} for {count:g}"
            yield Difference("state", "optimizer", detail, Excuse.NONE)
    for name, value in one.schedule.items():
        if other.schedule.get(name, value) != value:
            yield Difference("state", "schedule", f"{name} is {other.schedule[name]} for {value}", Excuse.NONE)
    shared = {name: (tensor, other.tensors[name]) for name, tensor in one.tensors.items() if name in other.tensors}
    odd = [name for name, (a, b) in shared.items() if a.checksum != b.checksum]
    if not odd:
        return
    moments = {name for name, (a, _) in shared.items() if a.role in ("first", "second") and a.nonzero}
    weights = shared.keys() & one.of_role("weight", "master")
    odd_moments, odd_weights = sorted(moments.intersection(odd)), sorted(weights.intersection(odd))
    probes = [(one.tensors[name].probes, other.tensors[name].probes) for name in odd_moments]
    gaps = [np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in probes if len(a) == len(b) and a.any()]
    # Chance reaches every trained tensor, and reaches the weights whenever it moves the moments far.
    confined = moments and 2 * len(odd_moments) <= len(moments)
    far = gaps and np.median(gaps) > BEYOND_KERNELS
    certain = confined or (far and (same_samples or (weights and not odd_weights)))
    kinds = {"Adam's moments": odd_moments, "the weights": odd_weights}
    parts = [f"{what} differ in {len(names)} tensors ({some(names, 1)})" for what, names in kinds.items() if names]
    detail = " and ".join(parts) or f"{some(odd, 1)} differs"
    topic = "optimizer" if odd_moments else "weights"
    yield Difference("state", topic, detail, Excuse.NONE if certain else Excuse.CHANCE)
