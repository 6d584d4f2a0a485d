"""Follows some coordinates of every tensor through one optimizer step."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.capture.tensors import dtype_name, stepped_tensors, whole
from rlqual.evidence.arrays import Floats, Integers, Probes
from rlqual.evidence.records import TensorStep

PROBES_PER_TENSOR = 256
WITNESSED_PROBES = 8000  # over all tensors
EMBEDDING_ROWS = 32
_MOMENTS = ("exp_avg", "exp_avg_sq")


class StepProbe:
    """Made when the gradient is complete and not yet clipped; `before_step` and `after_step` follow."""

    def __init__(self, model: nn.Module, optimizer: Any, tokens_in_use: Sequence[int]) -> None:
        self._optimizer = optimizer
        self._stepped = stepped_tensors(model, optimizer)
        self._own = {name: w for name, w in model.named_parameters() if w.requires_grad or name in self._stepped}
        self._tensors = {name: self._stepped.get(name, (weight,))[0] for name, weight in self._own.items()}
        vocabulary = max((m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)), default=0)
        self._indices = {
            name: _coordinates(name, weight.shape, tokens_in_use if weight.shape[:1] == (vocabulary,) else ())
            for name, weight in self._own.items()
        }
        gradients = {name: self._tensors[name].grad if w.grad is None else w.grad for name, w in self._own.items()}
        self._records = {name: self._describe(name, gradient) for name, gradient in gradients.items()}
        self._gradient = self._gather(list(gradients.values()))
        self._clipped = self._gradient
        self._before = self._read_state()
        self.steps = 0

    def witnessed(self) -> tuple[Integers, dict[str, Tensor]]:
        """The probes that the witness covers: their places among all, and their coordinates by trainable tensor."""
        each = max(4, WITNESSED_PROBES // max(1, len(self._own)))
        columns: list[int] = []
        coordinates, start = {}, 0
        for name, index in self._indices.items():
            if self._own[name].requires_grad and len(index):
                coordinates[name] = index[:each]
                columns.extend(range(start, start + len(coordinates[name])))
            start += len(index)
        return np.array(columns, np.int64), coordinates

    def before_step(self) -> None:
        self.steps += 1
        self._clipped = self._gather([tensor.grad for tensor in self._tensors.values()])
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
        weight, first, second = self._read_state()
        probes = Probes(
            tensor=np.repeat(np.arange(len(records), dtype=np.int32), [len(i) for i in self._indices.values()]),
            index=np.concatenate([np.zeros(0, np.int64), *(index.numpy() for index in self._indices.values())]),
            gradient=self._gradient,
            clipped=self._clipped,
            weight_before=self._before[0],
            weight_after=weight,
            first_before=self._before[1],
            first_after=first,
            second_before=self._before[2],
            second_after=second,
        )
        return records, probes

    def _describe(self, name: str, gradient: Tensor | None) -> TensorStep:
        norm, nonfinite = None, 0
        if gradient is not None:
            gradient = _dense(gradient)
            norm = _norm(gradient)
            nonfinite = 0 if np.isfinite(norm) else int((~gradient.isfinite()).sum())
        weight = self._own[name]
        return TensorStep(
            name=name,
            size=weight.numel(),
            dtype=dtype_name(self._tensors[name].dtype),
            trainable=weight.requires_grad,
            gradient_norm=norm,
            nonfinite=nonfinite,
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

    def _read_state(self) -> tuple[Floats, Floats, Floats]:
        first, second = ([self._slot(name, slot) for name in self._own] for slot in _MOMENTS)
        return self._gather(list(self._tensors.values())), self._gather(first), self._gather(second)

    def _gather(self, tensors: Sequence[Tensor | None]) -> Floats:
        parts = [np.zeros(0, np.float32)]
        for tensor, own, index in zip(tensors, self._own.values(), self._indices.values(), strict=True):
            if tensor is None or tensor.numel() != own.numel():
                parts.append(np.zeros(len(index), np.float32))
            else:
                parts.append(_dense(tensor).take(index.to(tensor.device)).float().cpu().numpy())
        return np.concatenate(parts)


def _coordinates(name: str, shape: torch.Size, rows_in_use: Sequence[int]) -> Tensor:
    """Most rows of an embedding get no gradient, so coordinates in the rows in use alternate with the fixed ones."""
    fixed = _fixed_coordinates(name, shape.numel())
    if not rows_in_use or len(shape) != 2:
        return torch.from_numpy(fixed)
    rows = np.resize([row for row in rows_in_use if row < shape[0]] or [0], len(fixed))
    mixed = np.stack([rows * shape[1] + fixed % shape[1], fixed], axis=1).ravel()
    return torch.from_numpy(mixed[np.sort(np.unique(mixed, return_index=True)[1])])


@functools.cache
def _fixed_coordinates(name: str, size: int) -> Integers:
    generator = np.random.default_rng(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))
    return generator.choice(size, min(size, PROBES_PER_TENSOR), replace=False)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else whole(tensor)


def _norm(gradient: Tensor) -> float:
    """By rows, as one long float32 sum loses digits; in float64 only where float32 overflows or underflows."""
    rows = torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.promote_types(gradient.dtype, torch.float32))
    norm = float(torch.linalg.vector_norm(rows.double()))
    return norm if 1e-15 < norm < 1e15 else float(torch.linalg.vector_norm(gradient, dtype=torch.float64))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | Tensor) else None
