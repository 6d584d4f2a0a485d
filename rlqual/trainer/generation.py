"""The sampler. Samples that are equal so far share one row of the cache, and a finished one gives its row up."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import nn

from rlqual.models.decoding import Decoder, cache_bytes_per_token
from rlqual.models.kernels import fast_linears
from rlqual.trainer.batches import left_pad
from rlqual.trainer.candidates import Head, append_turn
from rlqual.trainer.devices import precision
from rlqual.trainer.drawing import NextToken, SamplerSettings

Key = TypeVar("Key", bound=Hashable)

_CPU_CACHE_BYTES = 2**30
_MOST_ROWS = 256


@dataclass
class Generation:
    prompt_tokens: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # after temperature and filter
    finish: str = "length"
    heads: list[Head] | None = None


@torch.no_grad()
def generate(
    model: nn.Module, prompts: Sequence[list[int]], streams: Sequence[int], settings: SamplerSettings
) -> list[Generation]:
    """One completion for each prompt, drawn from the random stream of that seed and from nothing else."""
    generations = [Generation(list(prompt), heads=[] if settings.candidates else None) for prompt in prompts]
    if not generations:
        return []
    device = next(model.parameters()).device
    size = _rows_at_once(model, max(map(len, prompts)) + settings.max_new_tokens, device)
    with precision(settings.dtype, device), fast_linears(model, frozen=True):
        for start in range(0, len(generations), size):
            _decode(Decoder(model), generations[start : start + size], streams[start : start + size], settings, device)
    if settings.candidates:
        for done in generations:
            done.heads = append_turn(
                [], done.tokens, done.logprobs, done.heads, filtered=settings.filtered, limit=settings.candidates
            )
    return generations


def _rows_at_once(model: nn.Module, tokens: int, device: torch.device) -> int:
    """From the device's size, not from what is free, so that every phase decodes in the same batches."""
    budget = torch.cuda.get_device_properties(device).total_memory // 5 if device.type == "cuda" else _CPU_CACHE_BYTES
    return max(1, min(_MOST_ROWS, budget // (tokens * cache_bytes_per_token(model))))


def _decode(
    decoder: Decoder,
    generations: list[Generation],
    streams: Sequence[int],
    settings: SamplerSettings,
    device: torch.device,
) -> None:
    active = [(generation, random.Random(stream)) for generation, stream in zip(generations, streams, strict=True)]
    prompts = [tuple(generation.prompt_tokens) for generation in generations]
    distinct = list(dict.fromkeys(prompts))
    rows = _places(prompts, distinct)
    logits = decoder.feed(*left_pad(distinct, distinct[0][0], device))
    while True:
        choices = NextToken(logits, settings)
        tokens, logprobs = choices.draw(rows, [stream.random() for _, stream in active])
        heads = choices.heads(settings.candidates) if settings.candidates else []
        going_on, branches = [], []
        for (generation, stream), row, token, logprob in zip(active, rows, tokens, logprobs, strict=True):
            generation.tokens.append(token)
            generation.logprobs.append(logprob)
            if generation.heads is not None:
                generation.heads.append(heads[row])
            if token in settings.stop_tokens:
                generation.finish = "stop"
            elif len(generation.tokens) < settings.max_new_tokens:
                going_on.append((generation, stream))
                branches.append((row, token))
        if not going_on:
            return
        seated = _seat(list(dict.fromkeys(branches)))
        active, rows = going_on, _places(branches, seated)
        decoder.select([row for row, _ in seated])
        logits = decoder.feed(torch.tensor([[token] for _, token in seated], device=device))


def _seat(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Orders (row, token) pairs so that as many as possible keep their row, and the cache copies little."""
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying[row] if row in staying else next(moving) for row in range(len(branches))]


def _places(keys: Sequence[Key], distinct: Sequence[Key]) -> list[int]:
    place = {key: index for index, key in enumerate(distinct)}
    return [place[key] for key in keys]
