"""The coordinates that two arms both probed in one update, and how their gradients relate by layer."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from rlqual.evidence.arrays import Floats
from rlqual.evidence.views import Step
from rlqual.gates.probes import ProbedTensor, probed_tensors
from rlqual.reference.adamw import AdamState

TensorPair = tuple[ProbedTensor, ProbedTensor]

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")


@dataclass(frozen=True)
class Layer:
    name: str
    cosine: float | None  # None where a side has no gradient
    scale: float | None  # the second side's norm over the first's
    probes: int


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def shared_tensors(one: Step, other: Step) -> dict[str, TensorPair]:
    ours, theirs = _tensors(one), _tensors(other)
    pairs = {}
    for name in (name for name in ours if name in theirs and ours[name].record.size == theirs[name].record.size):
        _, here, there = np.intersect1d(ours[name].index, theirs[name].index, return_indices=True)
        if len(here):
            pairs[name] = _at(ours[name], here), _at(theirs[name], there)
    return pairs


def by_layer(tensors: dict[str, TensorPair]) -> list[Layer]:
    """The whole model comes last."""
    layers = defaultdict(list)
    for name, pair in tensors.items():
        numbered = re.match(r"(.*?\.\d+)\.", name)
        layers[numbered[1] if numbered else name.rpartition(".")[0] or name].append(pair)
    return [*(_layer(name, pairs) for name, pairs in layers.items()), _layer("all", list(tensors.values()))]


def _layer(name: str, pairs: list[TensorPair]) -> Layer:
    """Probes give each tensor's cosine; its exact norms say how much it counts."""
    seen = [(a, b) for a, b in pairs if a.gradient.any() or b.gradient.any()]
    dot = sum(_cosine(a.gradient, b.gradient) * _norm(a) * _norm(b) for a, b in seen)
    size = math.prod(math.hypot(*(_norm(pair[side]) for pair in seen)) for side in (0, 1))
    ours, theirs = (math.hypot(*(_norm(pair[side]) for pair in pairs)) for side in (0, 1))
    cosine = float(np.clip(dot / size, -1, 1)) if size else None
    return Layer(name, cosine, theirs / ours if ours else None, sum(len(a.index) for a, _ in pairs))


def _norm(tensor: ProbedTensor) -> float:
    return tensor.record.gradient_norm or 0.0


def _cosine(one: Floats, other: Floats) -> float:
    size = float(np.linalg.norm(one) * np.linalg.norm(other))
    return float(one @ other) / size if size else 0.0


def _tensors(step: Step) -> dict[str, ProbedTensor]:
    probes = step.workers[0].probes.get(step.index)
    return {plain_name(t.record.name): t for t in probed_tensors(step.shares[0], probes)} if probes else {}


def _at(tensor: ProbedTensor, places: np.ndarray) -> ProbedTensor:
    before, after = (
        AdamState(s.weight[places], s.first[places], s.second[places]) for s in (tensor.before, tensor.after)
    )
    return ProbedTensor(
        tensor.record, tensor.index[places], tensor.gradient[places], tensor.clipped[places], before, after
    )
