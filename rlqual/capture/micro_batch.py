"""A padded or packed micro-batch, cut into segments, and what its forward and backward pass showed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.capture.wrappers import computing_dtype
from rlqual.errors import RecorderError
from rlqual.evidence.arrays import Floats, Integers, integers
from rlqual.evidence.snapshots import DropoutDraw
from rlqual.evidence.trajectories import Segment, advantage_fields
from rlqual.models.forward import is_transformers, unwrapped
from rlqual.tensors.generators import devices_of, generators_sha256, read_generators

UNKNOWN = -1, -1  # a segment's rollout and sample, until its tokens tell them


@dataclass(frozen=True)
class Forward:
    """A forward pass that built a graph."""

    shape: tuple[int, ...]  # of its token ids
    generators: list[Tensor]  # before it
    generators_after: str
    drew: bool  # dropout was active


class MicroBatch:
    """Per-token tensors cover the last columns of `input_ids`; column c scores the token at that column."""

    def __init__(
        self,
        input_ids: Tensor,  # [row, column]
        loss_mask: Tensor,
        logprobs: Tensor | None = None,  # may have a leading axis of loops
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,  # a trajectory starts wherever they are 0
        advantages: Tensor | None = None,  # [row], [segment], or per token
        old_logprobs: Tensor | None = None,
        ref_logprobs: Tensor | None = None,
        entropies: Tensor | None = None,
        samples: Sequence[tuple[int, int]] | None = None,  # each segment's rollout and sample, if the trainer knows
        has_filler: bool = False,  # it may hold made-up rows with no loss, as any packed one may
    ) -> None:
        self.samples, self.has_filler = samples, has_filler
        self._ids, self._kept = _copy(input_ids), _copy(loss_mask).bool().numpy()
        self._attended = torch.ones_like(self._ids) if attention_mask is None else _copy(attention_mask).long()
        self._positions = None if position_ids is None else _copy(position_ids)
        self._starts = [self._starts_in(row) for row in range(len(self._ids))]
        self._logprobs = None if logprobs is None else _by_loop(logprobs)[-1]
        self._old, self._ref = (None if given is None else _by_loop(given)[0] for given in (old_logprobs, ref_logprobs))
        self._entropies = None if entropies is None else _by_loop(entropies)[0]
        self._slopes: Floats | None = None
        self._advantages: Floats | None = None
        if advantages is not None:
            self._advantages = self._by_segment(_copy(advantages).double().numpy())
        self._slopes_shape: tuple[int, ...] | None = None
        self.on_slopes: Callable[[], None] = lambda: None
        if logprobs is not None and logprobs.requires_grad:
            self._slopes_shape = (1, *logprobs.shape)[-3:]
            logprobs.register_hook(self._note_slopes)

    @property
    def has_slopes(self) -> bool:
        return self._slopes is not None

    def unscale(self, loss_scale: float) -> None:
        if self._slopes is not None:
            self._slopes = self._slopes / np.float32(loss_scale)

    def had_no_backward(self) -> None:
        if self._slopes is None and self._slopes_shape:
            self._slopes = np.zeros(self._slopes_shape, np.float32)

    @property
    def is_packed(self) -> bool:
        return any(len(starts) > 1 for starts in self._starts)

    def draw(self, forward: Forward) -> DropoutDraw:
        rows, width = self._ids.shape
        width -= forward.shape == (rows, width - 1)  # a loop may leave out the last column, which predicts nothing
        positions = self._positions if self.is_packed else None
        return DropoutDraw(
            integers(self._ids[:, :width].numpy()),
            integers(self._attended[:, :width].numpy()),
            None if positions is None else integers(positions[:, :width].numpy()),
            [integers(state.numpy()) for state in forward.generators],
            forward.generators_after if forward.shape == (rows, width) else "",
        )

    def segments(self, number: int = 0) -> list[Segment]:
        """After the backward pass they have their slopes."""
        places = [(row, place) for row, starts in enumerate(self._starts) for place in range(len(starts))]
        return [self._segment(number, at, row, place) for at, (row, place) in enumerate(places)]

    def _starts_in(self, row: int) -> Integers:
        attended = np.flatnonzero(self._attended[row].numpy())
        if self._positions is None or not len(attended):
            return attended[:1] if len(attended) else integers([0])
        return np.union1d(attended[:1], attended[self._positions[row].numpy()[attended] == 0])

    def _by_segment(self, advantages: Floats) -> Floats:
        """One for each segment, or for each token."""
        count = sum(map(len, self._starts))
        if advantages.shape in (self._kept.shape, (count,)):
            return advantages
        trains = [bool(len(segment.trained)) for segment in self.segments()]
        if self.is_packed and advantages.shape == (count := sum(trains),):  # the padding has positions of its own
            return np.bincount(np.flatnonzero(trains), advantages, len(trains)).astype(float)
        raise RecorderError(
            f"`advantages` has the shape {list(advantages.shape)}. Give one for each of the {count} sequences, or "
            f"one for each token, in the shape of `loss_mask` {list(self._kept.shape)}."
        )

    def _segment(self, number: int, at: int, row: int, place: int) -> Segment:
        starts, offset = self._starts[row], self._ids.shape[1] - self._kept.shape[1]
        start, following = int(starts[place]), starts[place + 1] if place + 1 < len(starts) else self._ids.shape[1]
        length = np.flatnonzero(self._attended[row, start:following].numpy()).max(initial=-1) + 1
        columns = np.flatnonzero(self._kept[row]) + offset
        columns = columns[((columns >= start) | (place == 0)) & (columns < following)]
        kept, hidden = columns - offset, np.flatnonzero(self._attended[row, start : start + length].numpy() == 0)

        def own(values: Floats | None) -> Floats | None:
            return None if values is None else values[..., row, kept]

        advantages = self._advantages
        if advantages is not None:
            advantages = advantages[at] if advantages.ndim == 1 else own(advantages)
        return Segment(
            *(UNKNOWN if self.samples is None else self.samples[at]),
            tokens=integers(self._ids[row, start : start + length].numpy()),
            trained=integers(columns - start),
            micro_batch=number,
            row=row,
            column=start,
            packed_after=place,
            unattended=integers(hidden) if len(hidden) else None,
            logprobs=own(self._logprobs),
            old_logprobs=own(self._old),
            ref_logprobs=own(self._ref),
            slopes=own(self._slopes),
            entropies=own(self._entropies),
            **advantage_fields(advantages),
        )

    def _note_slopes(self, gradient: Tensor) -> None:
        self.on_slopes()
        slopes = _by_loop(gradient)
        self._slopes = slopes if self._slopes is None else self._slopes + slopes


class ForwardWatch:
    """Sees the start of each forward pass that builds a graph: the random generator's state, and the precision."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._begun: tuple[tuple[int, ...], list[Tensor]] | None = None
        self.dtype: str | None = None
        self.autocast = False
        embedding = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
        if is_transformers(model):  # a vision tower's may come first
            embedding = next(
                (own for own in unwrapped(model).get_input_embeddings().modules() if isinstance(own, nn.Embedding)),
                embedding,
            )
        self.gave_router_logits = False
        self._hooks = [] if embedding is None else [embedding.register_forward_pre_hook(_Unshared(self._note))]
        if hasattr(getattr(model, "config", None), "output_router_logits"):
            self._hooks.append(model.register_forward_hook(_Unshared(self._note_output)))

    def take(self) -> Forward | None:
        """The first since the last call."""
        begun, self._begun = self._begun, None
        if begun is None:
            return None
        devices, training = devices_of(self._model), any(module.training for module in self._model.modules())
        drew = training and not all(map(torch.equal, begun[1], read_generators(devices)))
        return Forward(*begun, generators_sha256(devices), drew)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.gave_router_logits |= torch.is_grad_enabled() and bool(getattr(output, "router_logits", None))

    def _note(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled() and self._begun is None:
            devices = devices_of(self._model)
            self._begun = tuple(inputs[0].shape) if inputs else (), read_generators(devices)
            self.dtype, self.autocast = computing_dtype(module), torch.is_autocast_enabled(devices[0].type)


class _Unshared:
    """A hook that does nothing in a copy of its model, and that a pickled model does not take along."""

    def __init__(self, note: Any = None) -> None:
        self._note = note

    def __call__(self, *seen: Any) -> None:
        if self._note is not None:
            self._note(*seen)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Unshared, ()


def _by_loop(tensor: Tensor) -> Floats:  # [loop, row, column]
    return _copy(tensor if tensor.dim() == 3 else tensor[None]).float().numpy()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
