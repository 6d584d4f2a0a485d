"""A looped model made from an ordinary one.

A block of layers runs T times, each layer as `h + (layer(h) - h) / T`, and every loop is read out through the layers
after the block. It is all done by hooks, so the parameters keep their names and the model stays what it was.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from rlqual.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]  # a layer's arguments, but for the hidden state


def add_damped_loop(model: Any, loops: int, block: tuple[int, int] | None) -> None:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    layers = next((layers for layers in lists if len(layers) == count), None)
    if layers is None:
        raise InputError(f"model.loops: a {model.config.model_type} model has no plain list of layers to loop over.")
    if block is None and len(layers) < 4:
        raise InputError(f"model.loops: the model has only {len(layers)} layers. Name a block with model.loop_layers.")
    first, last = block or (len(layers) - 4, len(layers) - 3)
    if not 0 <= first <= last < len(layers):
        raise InputError(
            f"model.loop_layers: [{first}, {last}] is not a first and a last layer from 0 to {len(layers) - 1}."
        )
    model.damped_loop = DampedLoop(first, list(layers[first : last + 1]), list(layers[last + 1 :]), loops)


class DampedLoop:
    def __init__(self, first: int, block: list[nn.Module], tail: list[nn.Module], loops: int) -> None:
        self.first = first  # the number of the block's first layer
        self.block = block
        self.tail = tail
        self.loops = loops
        self._calls: list[Call] = []
        self._earlier: list[Tensor] = []  # the earlier loops' states, on their way through the tail
        self._caches: Sequence[Cache] = ()
        self._every_loop = False
        self._repeating = False
        for layer in block:
            layer.register_forward_hook(self._after_block_layer, with_kwargs=True)
        for layer in tail:
            layer.register_forward_hook(self._after_tail_layer, with_kwargs=True)

    @contextmanager
    def reading_every_loop(self) -> Iterator[None]:
        """The last layer gives out every loop's state, stacked along the batch."""
        self._every_loop = True
        try:
            yield
        finally:
            self._every_loop, self._earlier = False, []

    @contextmanager
    def caching(self, caches: Sequence[Cache]) -> Iterator[None]:
        """One cache for each loop after the first, as a loop attends to its own keys only."""
        self._caches = caches
        try:
            yield
        finally:
            self._caches = ()

    def _after_block_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        before, call = _split(args, kwargs)
        hidden = before + (_hidden(output) - before) / self.loops
        if self._repeating:
            return _replace(output, hidden)
        self._calls = [call] if layer is self.block[0] else [*self._calls, call]
        if layer is self.block[-1]:
            calls, self._calls = self._calls, []
            for loop in range(1, self.loops):
                if self._every_loop:
                    self._earlier.append(hidden)
                for member, member_call in zip(self.block, calls, strict=True):
                    hidden = self._repeat(member, hidden, self._with_own_cache(member_call, loop))
        return self._hand_on(layer, output, hidden)

    def _after_tail_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self._repeating or not self._every_loop:
            return output
        _, call = _split(args, kwargs)
        self._earlier = [self._repeat(layer, hidden, call) for hidden in self._earlier]
        return self._hand_on(layer, output, _hidden(output))

    def _hand_on(self, layer: nn.Module, output: Any, hidden: Tensor) -> Any:
        if self._every_loop and layer is (self.tail or self.block)[-1]:
            hidden = torch.cat([*self._earlier, hidden])
        return _replace(output, hidden)

    def _repeat(self, layer: nn.Module, hidden: Tensor, call: Call) -> Tensor:
        self._repeating = True
        try:
            return _hidden(layer(hidden, *call[0], **call[1]))
        finally:
            self._repeating = False

    def _with_own_cache(self, call: Call, loop: int) -> Call:
        def own(value: Any) -> Any:
            if not isinstance(value, Cache):
                return value
            if not self._caches:
                raise RuntimeError("A damped loop needs a cache for each loop: use Decoder, or pass use_cache=False.")
            return self._caches[loop - 1]

        return tuple(map(own, call[0])), {name: own(value) for name, value in call[1].items()}


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Call]:
    rest = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    return (args[0] if args else kwargs["hidden_states"]), (args[1:], rest)


def _hidden(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def _replace(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])
