"""Fingerprints and probes of shards, against those of the whole."""

import itertools

import numpy as np
import pytest
import torch

from rlqual.capture.coordinates import Coordinates
from rlqual.tensors.fingerprints import fingerprints, partial_sum
from rlqual.tensors.flat_parts import FlatPart
from rlqual.tensors.shards import Shard

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8]


def random_tensor(seed):
    draw = np.random.default_rng(seed)
    values = torch.tensor(draw.normal(0, 30, draw.integers(2, 9, draw.integers(1, 4))))
    return values.to(DTYPES[seed % len(DTYPES)]), draw


def random_shards(whole, draw):
    edges = [sorted({0, size, *draw.integers(0, size, 2).tolist()}) for size in whole.shape]
    for box in itertools.product(*map(itertools.pairwise, edges)):
        local = whole[tuple(slice(*edge) for edge in box)]
        yield Shard(local, tuple(whole.shape), tuple(start for start, _ in box), (0,))


def mark(tensor):
    return fingerprints({"": tensor})[""]


@pytest.mark.parametrize("seed", range(20))
def test_any_sharding_adds_up_to_the_whole(seed):
    whole, draw = random_tensor(seed)
    shards = [slab for shard in random_shards(whole, draw) for slab in shard.slabs(int(draw.integers(1, 40)))]
    assert sum(partial_sum(shard, whole.dtype) for shard in shards) % 2**64 == int(mark(whole)[-16:], 16)

    index, found = draw.permutation(whole.numel())[:20], torch.zeros(min(20, whole.numel()), dtype=whole.dtype)
    for here, values in (shard.take(index) for shard in shards):
        found[here] += values
    assert torch.equal(found, whole.flatten()[index])


@pytest.mark.parametrize("seed", range(20))
def test_the_least_change_shows(seed):
    whole, draw = random_tensor(seed)
    bits = whole.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[whole.element_size()])
    nudged, (up, down) = bits.clone(), draw.permutation(whole.numel())[:2]
    nudged.view(-1)[up] += 1
    nudged.view(-1)[down] -= 1
    others = [nudged.view(whole.dtype), whole.flip(0), whole.flip(-1).contiguous(), torch.zeros_like(whole)]
    assert all((mark(other) == mark(whole)) == torch.equal(other, whole) for other in others)


def test_a_cast_is_that_of_the_cast_tensor():
    whole = torch.randn(600, 700, generator=torch.Generator().manual_seed(0))
    assert fingerprints({"": whole}, {"": torch.bfloat16})[""] == mark(whole.bfloat16()) != mark(whole)
    assert mark(whole.T.contiguous().T) == mark(whole) != mark(-whole)


def test_fingerprints_and_probes_never_change_between_releases():
    weights = {"w": torch.nn.Parameter(torch.arange(6000.0).view(60, 100))}
    assert fingerprints(weights) == {"w": "float32:+8f312612777bd000"}
    assert Coordinates.of(torch.nn.Module(), weights, []).probed["w"][:4].tolist() == [1775, 4629, 3103, 981]


def test_each_expert_has_probes_of_its_own():
    weights = {f"layer.{n}.experts": torch.empty(300, 64, 32, device="meta", requires_grad=True) for n in range(100)}
    for index in Coordinates.of(torch.nn.Module(), weights, []).replayed.values():
        assert set(index // (64 * 32)) == set(range(300))


@pytest.mark.parametrize("seed", range(30))
def test_runs_of_a_flattened_tensor_add_up_to_it_as_boxes_probes_and_fingerprints(seed):
    whole, draw = random_tensor(seed)
    flat, index = whole.flatten(), draw.permutation(whole.numel())[:5]
    edges = itertools.pairwise(sorted([0, len(flat), *draw.integers(0, len(flat), 3).tolist()]))
    parts = [FlatPart(flat[a:b].clone, a, whole.shape, (0,), whole.dtype, whole.device) for a, b in edges]
    rebuilt, probed, shards = torch.zeros_like(whole), torch.zeros_like(flat[index]), list(map(Shard.of, parts))
    for shard in shards:
        here, values = shard.take(index)
        probed[here] += values
        for box in shard.boxes():
            rebuilt[box.box] += box.local
    assert torch.equal(rebuilt, whole)
    assert torch.equal(probed, flat[index])
    assert sum(partial_sum(shard, whole.dtype) for shard in shards) % 2**64 == int(
        fingerprints({"": whole})[""][-16:], 16
    )
