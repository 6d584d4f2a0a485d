"""Follows some coordinates of every tensor through one optimizer step. Each rank reads its own shards."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.capture.coordinates import fixed_coordinates
from rlqual.capture.moments import Quantised, moment_in
from rlqual.capture.wrappers import stepped_tensors
from rlqual.evidence.arrays import Floats, Integers, Probes, ReferenceProbes, floats
from rlqual.evidence.records import TensorStep
from rlqual.tensors.shards import Shard, TensorSource, dtype_name, is_sharded, over_shards, stock_name
from rlqual.tensors.zero import ZeroOptimizer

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


def values_at(tensors: Mapping[str, Tensor], indices: Mapping[str, Integers]) -> dict[str, Floats]:
    """Of the flattened wholes. All ranks ask together."""
    values = _joined(tensors, indices, [_read(tensors, indices)])[0]
    return dict(zip(indices, np.split(values, np.cumsum(list(map(len, indices.values())))), strict=False))


class StepProbe:
    """Made when the gradient is complete and not yet clipped; `before_step` and `after_step` follow."""

    def __init__(
        self, weights: Mapping[str, Tensor], optimizer: Any, indices: Mapping[str, Integers], loss_scale: float = 1.0
    ) -> None:
        self._optimizer, self._indices = optimizer, indices
        self._stepped = stepped_tensors(weights, optimizer)
        self._own = {name: weights[name] for name in indices}
        self._tensors = {name: self._stepped.get(name, (weight,))[0] for name, weight in self._own.items()}
        # A master copy may get its gradient only later, unless it is a part of the tensor.
        own = {name: None if is_sharded(self._tensors[name]) else w.grad for name, w in self._own.items()}
        gradients = {name: self._tensors[name].grad if grad is None else grad for name, grad in own.items()}
        layout = {name: Shard.of(tensor) for name, tensor in self._tensors.items()}
        sizes = over_shards(layout, {name: _size(gradient, loss_scale) for name, gradient in gradients.items()})
        self._records = {name: self._describe(name, list(filter(None, sizes[name]))) for name in indices}
        self._gradient = self._read(gradients, loss_scale)
        self._clipped, self._before = dict(self._gradient), self._read_state()
        self._steps = Counter[str]()

    @property
    def steps(self) -> int:
        return max(self._steps.values(), default=0)

    @property
    def is_finite(self) -> bool:
        return not any(record.nonfinite for record in self._records.values())

    def before_step(self, divisor: float = 1.0) -> None:
        """A fused step may be told to divide the gradient itself."""
        names = self._optimizer.stepping() if isinstance(self._optimizer, ZeroOptimizer) else self._tensors.keys()
        self._steps.update(names or [""])
        clipped = self._read({name: self._tensors[name].grad for name in names}, divisor)
        self._clipped |= {name: clipped[name] for name in names}
        for name in names & self._stepped.keys():
            group = self._stepped[name][1]
            betas = group.get("betas")
            self._records[name] = dataclasses.replace(
                self._records[name],
                lr=_number(group.get("lr")),
                weight_decay=_number(group.get("weight_decay")),
                betas=(float(betas[0]), float(betas[1])) if betas else None,
                eps=_number(group.get("eps")),
            )

    def after_step(self) -> tuple[list[TensorStep], Probes]:
        records, after = list(map(self._completed, self._records.values())), self._read_state()
        moves = [side for pair in zip(self._before[:3], after, strict=False) for side in pair]
        spacings = after[3:] if any(record.quantised for record in records) else []
        tensor = np.repeat(np.arange(len(records), dtype=np.int32), list(map(len, self._indices.values())))
        index = np.concatenate([np.zeros(0, np.int64), *self._indices.values()])
        readings = [self._gradient, self._clipped, *moves, *spacings]
        return records, Probes(tensor, index, *_joined(self._tensors, self._indices, readings))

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

    def _completed(self, record: TensorStep) -> TensorStep:
        """An optimizer with no state at all hides nothing."""
        moments = [self._moment(record.name, number) for number in (0, 1)]
        return dataclasses.replace(
            record,
            step_after=self._adam_step(record.name),
            moments_read=all(moment is not None for moment in moments) or not self._state(record.name),
            quantised=isinstance(moments[0], Quantised),
        )

    def _state(self, name: str) -> Any:
        return self._optimizer.state.get(self._tensors[name], {})

    def _moment(self, name: str, number: int) -> Any:
        return moment_in(self._state(name), number, self._own[name].numel())

    def _adam_step(self, name: str) -> int | None:
        step = self._state(name).get("step")
        return None if step is None else int(step)

    def _read_state(self) -> list[dict[str, Floats]]:
        """The weights, the two moments, and the spacing of each."""
        readings, spacings = [self._read(self._tensors)], [self._read({}), self._read({})]
        for number, spacing in enumerate(spacings):
            moments = {name: self._moment(name, number) for name in self._own}
            quantised = {name: moments.pop(name) for name in self._own if isinstance(moments[name], Quantised)}
            readings.append(self._read(moments))
            for name, moment in quantised.items():
                readings[-1][name], spacing[name] = moment.take(self._indices[name])
        return readings + spacings

    def _read(self, tensors: Mapping[str, Tensor | None], divisor: float = 1.0) -> dict[str, Floats]:
        fitting = {
            name: own for name, own in tensors.items() if own is not None and own.numel() == self._own[name].numel()
        }
        return {name: values / np.float32(divisor) for name, values in _read(fitting, self._indices).items()}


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


def _size(gradient: Tensor | None, loss_scale: float) -> tuple[float, int] | None:
    """Its norm, and the count of elements that are not finite."""
    if gradient is None:
        return None
    # By rows, as one long float32 sum loses digits; in float64 only where float32 overflows or underflows.
    if not (slabs := [slab.local for slab in Shard.of(gradient).slabs(_SLAB)]):
        return 0.0, 0
    wide = torch.promote_types(slabs[0].dtype, torch.float32)
    rows = torch.cat([torch.linalg.vector_norm(slab, dim=-1, dtype=wide).flatten() for slab in slabs])
    norm = float(torch.linalg.vector_norm(rows.double()))
    if not 1e-15 < norm < 1e15:
        norm = math.hypot(*(float(torch.linalg.vector_norm(slab, dtype=torch.float64)) for slab in slabs))
    return norm / loss_scale, 0 if math.isfinite(norm) else sum(int((~slab.isfinite()).sum()) for slab in slabs)


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | Tensor) else None
