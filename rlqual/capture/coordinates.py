"""Which coordinates of each tensor are probed. A hash of its name fixes them, in any release of NumPy."""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from rlqual.evidence.arrays import Integers
from rlqual.evidence.trajectories import Trajectory

PROBES_PER_TENSOR = 256
REPLAYED_PROBES = 8000  # over all tensors
EMBEDDING_ROWS = 32


@dataclass(frozen=True)
class Coordinates:
    """Of one update, and the same on every rank."""

    probed: dict[str, Integers]  # into the flattened tensor
    replayed: dict[str, Integers]  # the first of those, by trainable tensor

    @classmethod
    def of(cls, model: nn.Module, weights: Mapping[str, Tensor], samples: Iterable[Trajectory]) -> "Coordinates":
        vocabulary = max((m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)), default=0)
        in_use, each = _tokens_in_use(samples), max(4, REPLAYED_PROBES // max(1, len(weights)))
        probed, replayed = {}, {}
        for name, weight in weights.items():
            shape = tuple(weight.shape)
            probed[name] = fixed_coordinates(name, shape)
            if len(shape) == 2 and shape[0] == vocabulary:
                probed[name] = _with_rows(probed[name], shape[1], in_use[in_use < vocabulary])
            if weight.requires_grad and weight.numel():
                replayed[name] = probed[name][: max(each, _experts(shape))]
        return cls(probed, replayed)

    @property
    def columns(self) -> Integers:
        """The places of the replayed probes among all."""
        starts = dict(zip(self.probed, np.cumsum([0, *map(len, self.probed.values())]), strict=False))
        places = (starts[name] + np.arange(len(index)) for name, index in self.replayed.items())
        return np.concatenate([np.zeros(0, np.int64), *places])


def _tokens_in_use(samples: Iterable[Trajectory]) -> Integers:
    """The commonest of those that predict a sampled token, as most rows of an embedding get no gradient."""
    inputs = (sample.tokens[sample.sampled[sample.sampled > 0] - 1] for sample in samples)
    tokens, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *inputs]), return_counts=True)
    return np.sort(tokens[np.argsort(-counts, kind="stable")[:EMBEDDING_ROWS]])


def _with_rows(fixed: Integers, width: int, rows: Integers) -> Integers:
    if not len(rows):
        return fixed
    return _distinct(np.stack([np.resize(rows, len(fixed)) * width + fixed % width, fixed], axis=1).ravel())


def _experts(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) == 3 else 1


@functools.cache
def fixed_coordinates(name: str, shape: tuple[int, ...]) -> Integers:
    size, experts = math.prod(shape), _experts(shape)
    count = max(PROBES_PER_TENSOR, experts)
    hashes = np.frombuffer(hashlib.shake_128(name.encode()).digest(8 * 4 * count), "<u8") >> np.uint64(1)
    if size <= len(hashes):
        return np.argsort(hashes[:size], kind="stable")[:count]
    each = size // experts
    return _distinct(np.arange(len(hashes)) % experts * each + hashes.astype(np.int64) % each)[:count]


def _distinct(index: Integers) -> Integers:
    return index[np.sort(np.unique(index, return_index=True)[1])]
