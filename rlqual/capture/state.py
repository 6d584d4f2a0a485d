"""Reads a live trainer's state."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.capture.digests import describe, fingerprint, fingerprints, sha256s
from rlqual.capture.tensors import stepped_tensors
from rlqual.errors import theirs
from rlqual.evidence.records import State
from rlqual.witness.plain import devices_of, read_generators


@dataclass
class LiveState:
    model: nn.Module
    optimizer: Any
    scheduler: Any = None
    reference: nn.Module | None = None
    parts: Callable[[], Mapping[str, Any]] = dict

    def read(self, updates: int, *, in_full: bool, weights: dict[str, str] | None = None) -> State:
        """With SHA-256 if `in_full`, else with fingerprints. `weights` are digests already at hand."""
        digests = sha256s if in_full else fingerprints
        slots = dict(self._optimizer_slots())
        arrays = {name: slot for name, slot in slots.items() if isinstance(slot, Tensor) and slot.dim()}
        scalars = {name: describe(slot) for name, slot in slots.items() if name not in arrays}
        return State(
            updates=updates,
            weights=weights or digests(self.model.named_parameters()),
            optimizer=digests(arrays.items()) | scalars,
            reference=self._reference(),
            parts={name: describe(value) for name, value in (self._own_parts() | dict(theirs(self.parts))).items()},
        )

    def _optimizer_slots(self) -> Iterator[tuple[str, Any]]:
        own = dict(self.model.named_parameters())
        for name, (tensor, _) in stepped_tensors(self.model, self.optimizer).items():
            if tensor is not own[name]:
                yield f"{name}:master", tensor
            for slot, value in self.optimizer.state.get(tensor, {}).items():
                yield f"{name}:{slot}", value

    def _reference(self) -> str | None:
        if self.reference is None:
            return None
        # A policy with its adapter turned off may serve as the reference.
        adapter = self.reference is self.model and not all(weight.requires_grad for weight in self.model.parameters())
        weights = (weight for weight in self.reference.parameters() if not (adapter and weight.requires_grad))
        return describe(sorted(map(fingerprint, weights)))

    def _own_parts(self) -> dict[str, Any]:
        parts = {
            "rng.torch": torch.get_rng_state(),
            "rng.python": random.getstate(),
            "rng.numpy": np.random.get_state(),
        }
        if gpus := [device for device in devices_of(self.model) if device.type == "cuda"]:
            parts["rng.cuda"] = torch.cat(list(read_generators(gpus).values()))
        if self.scheduler is not None:
            scheduler = getattr(self.scheduler, "scheduler", self.scheduler)
            rates = [float(group["lr"]) for group in self.optimizer.param_groups]
            parts["scheduler"] = {"step": getattr(scheduler, "last_epoch", None), "lr": rates}
        return parts | self._buffers()

    def _buffers(self) -> dict[str, str]:
        """Those outside the state dict are mostly caches, which a model rebuilds, so they are named apart."""
        found = {}
        for prefix, module in self.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                kind = "unsaved buffer" if name in module._non_persistent_buffers_set else "buffer"
                found[f"{kind} {prefix}{'.' if prefix else ''}{name}"] = fingerprint(buffer)
        return found
