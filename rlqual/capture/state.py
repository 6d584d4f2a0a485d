"""Reads a live trainer's state."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlqual.capture.digests import describe, sha256s
from rlqual.capture.wrappers import stepped_tensors
from rlqual.errors import theirs
from rlqual.evidence.records import State
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.generators import devices_of, read_generators
from rlqual.tensors.shards import TensorSource, saved_buffers


@dataclass
class LiveState:
    source: TensorSource
    optimizer: Any
    scheduler: Any = None
    reference: TensorSource | None = None
    parts: Callable[[], Mapping[str, Any]] = dict

    def read(self, updates: int, *, in_full: bool, weights: dict[str, str] | None = None) -> State:
        """With SHA-256 if `in_full`, else with fingerprints. `weights` are digests already at hand."""
        digests = sha256s if in_full else fingerprints
        slots = dict(self._optimizer_slots())
        arrays = {name: slot for name, slot in slots.items() if getattr(slot, "shape", ())}
        scalars = {name: describe(slot) for name, slot in slots.items() if name not in arrays}
        return State(
            updates=updates,
            weights=weights or digests(self.source.weights()),
            optimizer=digests(arrays) | scalars,
            reference=self._reference(),
            parts={name: describe(value) for name, value in (self._own_parts() | dict(theirs(self.parts))).items()},
        )

    def _optimizer_slots(self) -> Iterator[tuple[str, Any]]:
        own = self.source.weights()
        for name, (tensor, _) in stepped_tensors(own, self.optimizer).items():
            if tensor is not own[name]:
                yield f"{name}:master", tensor
            for slot, value in self.optimizer.state.get(tensor, {}).items():
                yield f"{name}:{slot}", value

    def _reference(self) -> str | None:
        if self.reference is None:
            return None
        # A policy with its adapter turned off may serve as the reference.
        weights = self.reference.weights()
        adapter = self.reference.model is self.source.model and not all(w.requires_grad for w in weights.values())
        kept = {name: weight for name, weight in weights.items() if not (adapter and weight.requires_grad)}
        return describe(sorted(fingerprints(kept).values()))

    def _own_parts(self) -> dict[str, Any]:
        parts = {
            "rng.torch": torch.get_rng_state(),
            "rng.python": random.getstate(),
            "rng.numpy": np.random.get_state(),
        }
        if gpus := [device for device in devices_of(self.source.model) if device.type == "cuda"]:
            parts["rng.cuda"] = torch.cat(read_generators(gpus))
        if self.scheduler is not None:
            scheduler = getattr(self.scheduler, "scheduler", self.scheduler)
            rates = [float(group["lr"]) for group in self.optimizer.param_groups]
            parts["scheduler"] = {"step": getattr(scheduler, "last_epoch", None), "lr": rates}
        return parts | self._buffers()

    def _buffers(self) -> dict[str, str]:
        """Those outside the state dict are mostly caches, which a model rebuilds, so they are named apart."""
        saved, marks = saved_buffers(self.source.model), fingerprints(dict(self.source.model.named_buffers()))
        return {f"{'buffer' if name in saved else 'unsaved buffer'} {name}": mark for name, mark in marks.items()}
