"""Turns a padded micro-batch into trained rows, and follows its forward and backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlqual.capture.tensors import computing_dtype
from rlqual.evidence.records import TrainedRow
from rlqual.witness.generators import RandomState, devices_of, read_generators


class MicroBatch:
    """Per-token tensors cover the last columns of `input_ids`; column c scores the token at that column."""

    def __init__(
        self,
        samples: Sequence[tuple[int, int]],  # rollout and sample id
        input_ids: Tensor,  # [row, column]
        attention_mask: Tensor | None,
        loss_mask: Tensor,
        logprobs: Tensor | None,  # may have a leading axis of loops
        advantages: Tensor | Sequence[float] | None,
        old_logprobs: Tensor | None,
        ref_logprobs: Tensor | None,
    ) -> None:
        per_token = {"logprobs": logprobs, "old_logprobs": old_logprobs, "ref_logprobs": ref_logprobs}
        for name, tensor in per_token.items():
            if tensor is not None and tensor.shape[-2:] != loss_mask.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, but loss_mask has {list(loss_mask.shape)}")
        if not len(samples) == len(input_ids) == len(loss_mask) or loss_mask.shape[1] > input_ids.shape[1]:
            raise ValueError(
                f"{len(samples)} samples do not fit input_ids of shape {list(input_ids.shape)} "
                f"and a loss_mask of shape {list(loss_mask.shape)}"
            )
        self.samples = [(int(rollout), int(sample)) for rollout, sample in samples]
        self.input_ids = _copy(input_ids)
        self.attention_mask = (
            torch.ones_like(self.input_ids) if attention_mask is None else _copy(attention_mask).long()
        )
        self._loss_mask = _copy(loss_mask).bool()
        self._logprobs = None if logprobs is None else _by_loop(logprobs)
        self._advantages = None if advantages is None else [float(advantage) for advantage in advantages]
        self._old, self._ref = (None if tensor is None else _copy(tensor) for tensor in (old_logprobs, ref_logprobs))
        self._slopes: Tensor | None = None
        if logprobs is not None and logprobs.requires_grad:
            logprobs.register_hook(self._note_slopes)

    def _note_slopes(self, gradient: Tensor) -> None:
        slopes = _by_loop(gradient)
        self._slopes = slopes if self._slopes is None else self._slopes + slopes

    def rows(self, number: int) -> list[TrainedRow]:
        return [self._row(number, place) for place in range(len(self.samples))]

    def _row(self, number: int, place: int) -> TrainedRow:
        attended = self.attention_mask[place].nonzero().flatten().tolist() or [0, -1]
        kept = self._loss_mask[place]
        first_column = self.input_ids.shape[1] - len(kept)
        return TrainedRow(
            *self.samples[place],
            micro_batch=number,
            tokens=self.input_ids[place, attended[0] : attended[-1] + 1].tolist(),
            trained=(kept.nonzero().flatten() + first_column - attended[0]).tolist(),
            advantage=None if self._advantages is None else self._advantages[place],
            left_padding=attended[0],
            logprobs=None if self._logprobs is None else self._logprobs[-1, place, kept].tolist(),
            old_logprobs=None if self._old is None else self._old[place, kept].tolist(),
            ref_logprobs=None if self._ref is None else self._ref[place, kept].tolist(),
            slopes=None if self._slopes is None else self._slopes[:, place, kept].tolist(),
        )


class ForwardWatch:
    """Sees the start of each forward pass that builds a graph: the random generator's state, and the precision."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._rng_state: RandomState | None = None
        self.dtype: str | None = None
        self.paused = False
        embedding = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
        self._hook = None if embedding is None else embedding.register_forward_pre_hook(_Unshared(self._note))

    def take(self) -> tuple[RandomState | None, bool | None]:
        """The generator's state before the latest forward pass, and whether dropout has drawn from it since."""
        before, self._rng_state = self._rng_state, None
        if before is None:
            return None, None
        training = any(module.training for module in self._model.modules())
        now = read_generators(list(before))
        return before, training and not all(torch.equal(before[device], now[device]) for device in now)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _note(self, module: nn.Module) -> None:
        if self.paused or not torch.is_grad_enabled() or self._rng_state is not None:
            return
        self._rng_state = read_generators(devices_of(self._model))
        self.dtype = computing_dtype(module)


class _Unshared:
    """A hook that does nothing in a copy of its model, and that a pickled model does not take along."""

    def __init__(self, note: Any = None) -> None:
        self._note = note

    def __call__(self, module: nn.Module, _: Any) -> None:
        if self._note is not None:
            self._note(module)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Unshared, ()


def _by_loop(tensor: Tensor) -> Tensor:  # [loop, row, column]
    return _copy(tensor if tensor.dim() == 3 else tensor[None])


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
