"""Reads what each backward pass adds to the gradient, before DDP or FSDP reduces it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rlqual.capture.coordinates import Coordinates
from rlqual.capture.micro_batch import MicroBatch
from rlqual.evidence.arrays import PassGradients, integers
from rlqual.tensors.fsdp1 import members_of
from rlqual.tensors.generators import devices_of, generators_sha256
from rlqual.tensors.shards import Shard, fsdp_units, is_sharded, stock_name


class BackwardWatch:
    """A pass is what one call of `backward` serves: mostly one micro-batch, or several whose losses were summed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooked: dict[int, Tensor] = {}
        # FSDP2 takes gradients of a gathered copy of each weight, which shows only during a forward pass.
        self._handles: list[RemovableHandle] = [
            unit.register_forward_pre_hook(functools.partial(self._before_forward, prefix))
            for prefix, unit in fsdp_units(model).items()
        ]
        self._is_flat = any(members_of(model))
        for member in members_of(model):
            if member.stepped.requires_grad:
                self._hook(member.handle.flat_param, member.name, member.whole)
        self.begin(Coordinates({}, {}))

    def begin(self, coordinates: Coordinates) -> None:
        self.coordinates = coordinates
        self._names = {stock_name(name): name for name in coordinates.replayed}  # a wrapper shows in some names only
        self.drew = False  # as when checkpointing computes dropout again without its generator's state
        self._pass_of: list[int] = []  # by micro-batch; a pass has the number of one that it serves
        self._running: int | None = None
        self._arriving: dict[str, Tensor] = {}
        self._added: list[tuple[int, str, Tensor]] = []  # by micro-batch and tensor

    def add(self, batch: MicroBatch) -> None:
        if not self._is_flat:
            self._hook_weights("", self._model)
        self._devices = devices_of(self._model)  # now, as FSDP2 changes its weights during the backward pass
        batch.on_slopes = functools.partial(self._enter, len(self._pass_of))
        self._pass_of.append(len(self._pass_of))

    def finish(self, batches: Sequence[MicroBatch], loss_scale: float = 1.0) -> PassGradients:
        for batch in batches:
            batch.unscale(loss_scale)
        replayed = self.coordinates.replayed
        starts = dict(zip(replayed, np.cumsum([0, *map(len, replayed.values())]), strict=False))
        passes = sorted({self._pass_of[number] for number, _, _ in self._added})
        gradients = np.zeros((len(passes), len(self.coordinates.columns)), np.float32)
        with np.errstate(all="ignore"):
            for number, name, values in self._added:
                columns = slice(starts[name], starts[name] + len(values))
                gradients[passes.index(self._pass_of[number]), columns] += values.cpu().numpy() / loss_scale
        served = [passes.index(own) if own in passes else -1 for own in self._pass_of]
        # A gradient that came by no recorded tensor may be that of any micro-batch without slopes.
        if set(range(len(passes))) <= {own for own, batch in zip(served, batches, strict=True) if batch.has_slopes}:
            for own, batch in zip(served, batches, strict=True):
                if own < 0:
                    batch.had_no_backward()
        self.begin(self.coordinates)
        return PassGradients(self.coordinates.columns, integers(served), gradients)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_forward(self, prefix: str, unit: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            self._hook_weights(prefix, unit)

    def _hook_weights(self, prefix: str, module: nn.Module) -> None:
        for name, weight in module.named_parameters(prefix):
            if weight.requires_grad and not is_sharded(weight) and id(weight) not in self._hooked:
                self._hooked[id(weight)] = weight
                self._hook(weight, name)

    def _hook(self, tensor: Any, name: str, place: slice | None = None) -> None:
        """With a `place`, the weight is that run of a flat tensor."""
        self._handles.append(tensor.register_hook(functools.partial(self._arrives, stock_name(name), place)))
        self._handles.append(
            tensor.register_post_accumulate_grad_hook(functools.partial(self._counts, stock_name(name)))
        )

    def _enter(self, number: int) -> None:
        if self._running is None:
            self._running = number
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._leave, self._generators()))
        joined, into = self._pass_of[number], self._pass_of[self._running]
        self._pass_of = [into if own == joined else own for own in self._pass_of]

    def _leave(self, generators: str) -> None:
        self._running = None
        self.drew |= generators != self._generators()

    def _generators(self) -> str:
        return generators_sha256(self._devices)

    def _arrives(self, name: str, place: slice | None, gradient: Tensor | None) -> None:
        if self._pass_of and gradient is not None and name in self._names:
            gradient = gradient if place is None else gradient[place]
            self._arriving[name] = Shard.of(gradient).take(self.coordinates.replayed[self._names[name]])[1].float()

    def _counts(self, name: str, _: Tensor) -> None:
        """`torch.autograd.grad` computes a gradient too, but adds it to nothing."""
        if (values := self._arriving.pop(name, None)) is not None:
            number = len(self._pass_of) - 1 if self._running is None else self._running
            self._added.append((number, self._names[name], values))
