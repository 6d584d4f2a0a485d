"""Follows some coordinates of every tensor through one optimizer step. Each rank reads its own shards."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.capture.coordinates import fixed_coordinates
from rlqual.capture.wrappers import stepped_tensors
from rlqual.evidence.arrays import Floats, Integers, Probes, ReferenceProbes, floats
from rlqual.evidence.records import TensorStep
from rlqual.tensors.shards import Shard, TensorSource, dtype_name, over_shards, stock_name

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SLAB = 2**22  # elements
_REFERENCE_PROBES = 16  # a tensor


def probed_weights(weights: Mapping[str, Tensor], optimizer: Any) -> dict[str, Tensor]:
    stepped = stepped_tensors(weights, optimizer)
    return {name: weight for name, weight in weights.items() if weight.requires_grad or name in stepped}


def probe_reference(reference: TensorSource, policy: TensorSource) -> ReferenceProbes:
    held, weights = ({stock_name(name): w for name, w in own.weights().items()} for own in (reference, policy))
    names = [name for name, weight in weights.items() if weight.requires_grad and name in held]
    indices = {name: fixed_coordinates(name, tuple(weights[name].shape))[:_REFERENCE_PROBES] for name in names}
    values = [_joined(own, indices, [_read(own, indices)])[0] for own in (held, weights)]
    epsilons = [torch.finfo(held[name].dtype).eps for name in names]
    return ReferenceProbes(values[0], values[1], floats(np.repeat(epsilons, list(map(len, indices.values())))))


class StepProbe:
    """Made when the gradient is complete and not yet clipped; `before_step` and `after_step` follow."""

    def __init__(self, weights: Mapping[str, Tensor], optimizer: Any, indices: Mapping[str, Integers]) -> None:
        self._optimizer, self._indices = optimizer, indices
        self._stepped = stepped_tensors(weights, optimizer)
        self._own = {name: weights[name] for name in indices}
        self._tensors = {name: self._stepped.get(name, (weight,))[0] for name, weight in self._own.items()}
        gradients = {name: self._tensors[name].grad if w.grad is None else w.grad for name, w in self._own.items()}
        shards = {name: Shard.of(gradient) for name, gradient in gradients.items() if gradient is not None}
        layout = {name: Shard.of(weight) for name, weight in self._own.items()}
        sizes = over_shards(layout, {name: _size(shards.get(name)) for name in indices})
        self._records = {name: self._describe(name, list(filter(None, sizes[name]))) for name in indices}
        self._gradient = self._clipped = self._read(gradients)
        self._before = self._read_state()
        self.steps = 0

    def before_step(self) -> None:
        self.steps += 1
        self._clipped = self._read({name: tensor.grad for name, tensor in self._tensors.items()})
        for name, (_, group) in self._stepped.items():
            betas = group.get("betas")
            self._records[name] = dataclasses.replace(
                self._records[name],
                lr=_number(group.get("lr")),
                weight_decay=_number(group.get("weight_decay")),
                betas=(float(betas[0]), float(betas[1])) if betas else None,
                eps=_number(group.get("eps")),
            )

    def after_step(self) -> tuple[list[TensorStep], Probes]:
        records = [
            dataclasses.replace(record, step_after=self._adam_step(name), moments_read=self._has_moments(name))
            for name, record in self._records.items()
        ]
        moves = (side for pair in zip(self._before, self._read_state(), strict=True) for side in pair)
        tensor = np.repeat(np.arange(len(records), dtype=np.int32), list(map(len, self._indices.values())))
        index = np.concatenate([np.zeros(0, np.int64), *self._indices.values()])
        return records, Probes(
            tensor, index, *_joined(self._own, self._indices, [self._gradient, self._clipped, *moves])
        )

    def _describe(self, name: str, sizes: list[tuple[float, int]]) -> TensorStep:
        weight = self._own[name]
        return TensorStep(
            name=name,
            size=weight.numel(),
            dtype=dtype_name(self._tensors[name].dtype),
            trainable=weight.requires_grad,
            gradient_norm=math.hypot(*(norm for norm, _ in sizes)) if sizes else None,
            nonfinite=sum(count for _, count in sizes),
            optimized=name in self._stepped,
            step_before=self._adam_step(name),
        )

    def _slot(self, name: str, slot: str) -> Any:
        return self._optimizer.state.get(self._tensors[name], {}).get(slot)

    def _adam_step(self, name: str) -> int | None:
        step = self._slot(name, "step")
        return None if step is None else int(step)

    def _has_moments(self, name: str) -> bool:
        """As torch's Adam keeps them. An optimizer with no state at all hides nothing."""
        slots, size = [self._slot(name, slot) for slot in _MOMENTS], self._own[name].numel()
        readable = all(isinstance(s, Tensor) and s.is_floating_point() and s.numel() == size for s in slots)
        return readable or not self._optimizer.state.get(self._tensors[name])

    def _read_state(self) -> list[dict[str, Floats]]:
        moments = [{name: self._slot(name, slot) for name in self._own} for slot in _MOMENTS]
        return list(map(self._read, [self._tensors, *moments]))

    def _read(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Floats]:
        fitting = {
            name: own for name, own in tensors.items() if own is not None and own.numel() == self._own[name].numel()
        }
        return _read(fitting, self._indices)


def _read(tensors: Mapping[str, Tensor], indices: Mapping[str, Integers]) -> dict[str, Floats]:
    """0 where a tensor is absent, or a probe lies on another rank."""
    found: dict[str, Floats] = {name: np.zeros(len(index), np.float32) for name, index in indices.items()}
    for name in tensors.keys() & indices.keys():
        here, values = Shard.of(tensors[name]).take(indices[name])
        found[name][here] = values.float().cpu().numpy()
    return found


def _joined(
    weights: Mapping[str, Tensor], indices: Mapping[str, Integers], readings: list[dict[str, Floats]]
) -> Floats:
    """Over the ranks that hold the shards: [reading, probe]."""
    layout, parts = {name: Shard.of(weights[name]) for name in indices}, {}
    for name, index in indices.items():
        here = layout[name].take(index)[0]
        parts[name] = here, np.stack([reading[name][here] for reading in readings])
    whole = [np.zeros((len(readings), 0), np.float32)]
    for name, pieces in over_shards(layout, parts).items():
        whole.append(np.zeros((len(readings), len(indices[name])), np.float32))
        for here, values in pieces:
            whole[-1][:, here] = values
    return np.concatenate(whole, axis=1)


def _size(gradient: Shard | None) -> tuple[float, int] | None:
    """Its norm, and the count of elements that are not finite."""
    if gradient is None:
        return None
    # By rows, as one long float32 sum loses digits; in float64 only where float32 overflows or underflows.
    slabs = [slab.local for slab in gradient.slabs(_SLAB)]
    wide = torch.promote_types(gradient.local.dtype, torch.float32)
    rows = torch.cat([torch.linalg.vector_norm(slab, dim=-1, dtype=wide).flatten() for slab in slabs])
    norm = float(torch.linalg.vector_norm(rows.double()))
    if not 1e-15 < norm < 1e15:
        norm = math.hypot(*(float(torch.linalg.vector_norm(slab, dtype=torch.float64)) for slab in slabs))
    return norm, 0 if math.isfinite(norm) else sum(int((~slab.isfinite()).sum()) for slab in slabs)


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | Tensor) else None
