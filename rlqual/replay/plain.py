"""A model that is replay's own to change: its plain forward pass in float32, or rounding as the trainer's does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from rlqual.evidence.arrays import Integers
from rlqual.models.forward import as_index, forward_any, is_transformers
from rlqual.models.rounding import REPACKING, autocast, jittered, tf32
from rlqual.replay.taps import Taps
from rlqual.tensors.generators import devices_of
from rlqual.tensors.shards import stock_name

STACKED_TOKENS = 256  # in one pass; below this, reading the weights takes longer than multiplying by them


class PlainModel:
    def __init__(
        self, model: nn.Module, dtype: str | None, used_as: Mapping[str, str] | None = None, allow_tf32: bool = False
    ) -> None:
        """`dtype` is that of the trainer's forward pass, and `used_as` that of each tensor there."""
        self.model, self.dtype, self.devices = model, dtype, devices_of(model)
        self.weights = {stock_name(name): weight for name, weight in model.named_parameters()}
        self.is_routed = any("expert" in name for name in self.weights)
        self.takes_layout = is_transformers(model)
        self.stacks_rows = False  # True for a stock class that is known to keep rows apart, along the first axis
        self.widens = True  # False for a trainer's own model whose kernels refuse float32
        self._used_as = {stock_name(name): getattr(torch, own) for name, own in (used_as or {}).items()}
        self._allow_tf32 = allow_tf32
        self._dropping = [module for module in model.modules() if module.training]
        self._dequantised_to = {own: own.compute_dtype for own in model.modules() if "compute_dtype" in vars(own)}
        for module in self._dequantised_to:
            vars(module)[REPACKING] = False

    @contextmanager
    def running(
        self,
        coordinates: Mapping[str, Tensor] | None = None,
        *,
        rounding: str | None = None,  # to this dtype, and with the trainer's own settings
        jitter: bool = False,
        dropout: bool = False,
        rows: int = 1,
    ) -> Iterator[Taps]:
        """Gradients are on at the `coordinates`, if there are any."""
        rounding = rounding or (None if self.widens else self.dtype)
        coordinates = {stock_name(name): index for name, index in (coordinates or {}).items()}
        for name, weight in self.weights.items():
            # The values fit the narrower dtype, so nothing is lost either way.
            if weight.is_floating_point() and not hasattr(weight, "quant_state"):
                weight.data = weight.data.to(self._used_as.get(name, weight.dtype) if rounding else torch.float32)
                weight.requires_grad_(name in coordinates)
        for module, dtype in self._dequantised_to.items():
            vars(module)["compute_dtype"] = dtype if rounding else torch.float32
        for module in self._dropping:
            module.training = dropout
        # With rounding the kernels are torch's own, so that the two runs differ in those too.
        taps = Taps(self.weights, coordinates, quick=not rounding, rows=rows)
        # In training mode a module may keep statistics in its buffers.
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()] if dropout else []
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(bool(coordinates)))
            stack.enter_context(autocast(self.devices[0], rounding))
            stack.enter_context(tf32(self._allow_tf32 and bool(rounding)))
            if taps.is_needed:
                stack.enter_context(taps)
            if jitter:
                stack.enter_context(jittered(self.model))
            yield taps
        for buffer, before in buffers:
            buffer.copy_(before)

    def rows_at_once(self, length: int) -> int:
        return max(1, STACKED_TOKENS // length) if self.stacks_rows else 1

    def logits(self, tokens: Integers, targets: Integers) -> Tensor:  # [target, vocabulary]
        """What predicts the tokens at the positions `targets`."""
        return forward_any(self.model, as_index(tokens)[None], as_index(targets - 1)).logits[-1][0].float()
