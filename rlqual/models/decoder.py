"""Decoding with a key-value cache whose rows can be copied and dropped."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from rlqual.models.forward import accepted, damped_loop, forward_loops, has_plain_attention, loop_count, unwrapped


class Decoder:
    """Feeds a batch of sequences to a model, a few tokens at a time."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._loop = damped_loop(model)
        self._caches = [_new_cache(model) for _ in range(self._loop.loops if self._loop else 1)]
        # Recurrent and hybrid models keep state of their own kinds, so they run over the whole sequence each time.
        names = accepted(model, cache=True) or accepted(model, past_key_values=True)
        keys_only = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in self._caches[0].layers)
        self._cache_name = next(iter(names), None) if keys_only else None
        self._optional = accepted(model, attention_mask=True, position_ids=True, logits_to_keep=True)
        self._tokens: Tensor | None = None
        self._mask: Tensor | None = None

    def feed(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """Appends [row, token], left-padded where `mask` is 0, and gives the next token's logits, [row, vocab]."""
        new = tokens.shape[1]
        mask = torch.ones_like(tokens) if mask is None else mask
        self._mask = mask = mask if self._mask is None else torch.cat([self._mask, mask], dim=1)
        positions = positions_of(mask)
        if self._cache_name is None:
            self._tokens = tokens if self._tokens is None else torch.cat([self._tokens, tokens], dim=1)
            last = torch.tensor([-1], device=tokens.device)
            outputs = forward_loops(self._model, self._tokens, attention_mask=mask, position_ids=positions, keep=last)
            return outputs.logits[-1][:, -1]
        offered = {"attention_mask": mask, "position_ids": positions[:, -new:], "logits_to_keep": 1}
        arguments = {name: offered[name] for name in self._optional} | {self._cache_name: self._caches[0]}
        with self._loop.caching(self._caches[1:]) if self._loop else nullcontext():
            logits: Tensor = self._model(input_ids=tokens, use_cache=True, **arguments).logits
        return logits[:, -1]

    def select(self, rows: list[int]) -> None:
        """Row i becomes what row `rows[i]` was. A row that stays in its place costs nothing."""
        assert self._mask is not None
        if rows == list(range(len(self._mask))):
            return
        index = torch.tensor(rows, device=self._mask.device)
        self._mask = self._mask[index]
        if self._tokens is not None:
            self._tokens = self._tokens[index]
            return
        moved = torch.tensor([new for new, old in enumerate(rows) if new != old], dtype=torch.long, device=index.device)
        for cache in self._caches:
            if cache.layer_class_to_replicate is _InPlaceLayer:
                for layer in cache.layers:
                    layer.move_rows(index, moved)
            else:
                cache.reorder_cache(index)


def positions_of(attention_mask: Tensor) -> Tensor:
    return (attention_mask.long().cumsum(-1) - 1).clamp(min=0)


def cache_bytes_per_token(model: nn.Module) -> int:
    """An estimate, in float32."""
    config = unwrapped(model).config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 4096) // heads
    slots = getattr(config, "num_hidden_layers", 32)
    if loop := damped_loop(model):
        slots += (loop.loops - 1) * len(loop.block)
    elif config.model_type == "ouro":
        slots *= loop_count(model)
    return int(2 * 4 * slots * width * (getattr(config, "num_key_value_heads", None) or heads))


def _new_cache(model: nn.Module) -> Any:
    if has_plain_attention(model):
        return Cache(layer_class_to_replicate=_InPlaceLayer)
    config = unwrapped(model).config
    return DynamicCache() if config.model_type == "ouro" else DynamicCache(config=config)


class _InPlaceLayer(DynamicLayer):
    """Writes into spare room, where the library's layer copies all its keys for every new token."""

    keys: Any
    values: Any
    _stores: tuple[Tensor, ...] = ()  # keys and values, [row, head, token, channel]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rows, start = len(key_states), self.get_seq_length()
        end = start + key_states.shape[2]
        if not self._stores:
            self._stores = (key_states[:, :, :0], value_states[:, :, :0])
            self.keys, self.values = self._stores
            self.is_initialized = True
        if end > self._stores[0].shape[2]:
            self._resize(rows, end + max(end // 4, 32))
        for store, states in zip(self._stores, (key_states, value_states), strict=True):
            store[:rows, :, start:end] = states
        self.keys, self.values = (store[:rows, :, :end] for store in self._stores)
        return self.keys, self.values

    def move_rows(self, index: Tensor, moved: Tensor) -> None:
        if not self._stores:
            return
        length = self.get_seq_length()
        if len(index) > len(self._stores[0]):
            self._resize(len(index), self._stores[0].shape[2])
        if len(moved):
            for store in self._stores:
                store[moved, :, :length] = store[index[moved], :, :length]
        self.keys, self.values = (store[: len(index), :, :length] for store in self._stores)

    def _resize(self, rows: int, tokens: int) -> None:
        held = (self.keys, self.values)
        self._stores = tuple(old.new_empty(rows, old.shape[1], tokens, old.shape[3]) for old in held)
        for store, old in zip(self._stores, held, strict=True):
            store[: len(old), :, : old.shape[2]] = old
