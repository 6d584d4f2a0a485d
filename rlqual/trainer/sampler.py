"""The sampler. Samples that are equal so far share one row of the cache, and a finished one gives its row up."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from rlqual.errors import RlqualError
from rlqual.evidence.arrays import floats, integers
from rlqual.evidence.trajectories import Trajectory
from rlqual.models.decoder import Decoder, cache_bytes_per_token
from rlqual.models.kernels import fast_linears
from rlqual.trainer.batches import left_pad
from rlqual.trainer.candidates import Head, append_turn
from rlqual.trainer.devices import precision

_CPU_CACHE_BYTES = 2**30
_MOST_ROWS = 256
_UNIT_MASS = 2.0**60


@dataclass(frozen=True)
class SamplerSettings:
    """What the sampler really uses. Nothing is taken from the model's generation_config but its end tokens."""

    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    candidates: int | None = None  # recorded for each token
    greedy: bool = False
    dtype: str = "float32"

    @property
    def filtered(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


@dataclass
class _Stream:
    """The state of one sample while it is being decoded."""

    prompt: list[int]
    random: random.Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # after temperature and filter
    finish: str = "length"
    heads: list[Head] = field(default_factory=list)


@torch.no_grad()
def generate(
    model: nn.Module, prompts: Sequence[list[int]], streams: Sequence[int], settings: SamplerSettings
) -> list[Trajectory]:
    """One completion for each prompt, drawn from the random stream of that seed and from nothing else."""
    decoded = [_Stream(list(prompt), random.Random(seed)) for prompt, seed in zip(prompts, streams, strict=True)]
    if not decoded:
        return []
    device = next(model.parameters()).device
    size = _rows_at_once(model, max(map(len, prompts)) + settings.max_new_tokens, device)
    with precision(settings.dtype, device), fast_linears(model, frozen=True):
        for start in range(0, len(decoded), size):
            _decode(Decoder(model), decoded[start : start + size], settings, device)
    return [_as_trajectory(done, settings) for done in decoded]


def _as_trajectory(done: _Stream, settings: SamplerSettings) -> Trajectory:
    sample = Trajectory.of(done.prompt, done.tokens, logprobs=done.logprobs, finish=done.finish)
    if not settings.candidates:
        return sample
    heads = append_turn(
        [], done.tokens, done.logprobs, done.heads, filtered=settings.filtered, limit=settings.candidates
    )
    slots = max(len(head.ids) for head in heads)
    return replace(
        sample,
        candidate_ids=integers([head.ids + [-1] * (slots - len(head.ids)) for head in heads]),
        candidate_logprobs=floats([head.logprobs + [-math.inf] * (slots - len(head.ids)) for head in heads]),
    )


def _rows_at_once(model: nn.Module, tokens: int, device: torch.device) -> int:
    """From the device's size, not from what is free, so that every phase decodes in the same batches."""
    budget = torch.cuda.get_device_properties(device).total_memory // 5 if device.type == "cuda" else _CPU_CACHE_BYTES
    return max(1, min(_MOST_ROWS, budget // (tokens * cache_bytes_per_token(model))))


def _decode(decoder: Decoder, active: list[_Stream], settings: SamplerSettings, device: torch.device) -> None:
    prompts = [tuple(stream.prompt) for stream in active]
    distinct = list(dict.fromkeys(prompts))
    rows = _places(prompts, distinct)
    logits = decoder.feed(*left_pad(distinct, distinct[0][0], device))
    while True:
        choices = NextToken(logits, settings)
        tokens, logprobs = choices.draw(rows, [stream.random.random() for stream in active])
        heads = choices.heads(settings.candidates) if settings.candidates else []
        going_on, branches = [], []
        for stream, row, token, logprob in zip(active, rows, tokens, logprobs, strict=True):
            stream.tokens.append(token)
            stream.logprobs.append(logprob)
            if heads:
                stream.heads.append(heads[row])
            if token in settings.stop_tokens:
                stream.finish = "stop"
            elif len(stream.tokens) < settings.max_new_tokens:
                going_on.append(stream)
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


def _places(keys: Sequence[Hashable], distinct: Sequence[Hashable]) -> list[int]:
    place = {key: index for index, key in enumerate(distinct)}
    return [place[key] for key in keys]


class NextToken:
    """The next token's distribution for each row of [row, vocab] logits: temperature, then top-k, then top-p."""

    def __init__(self, logits: Tensor, settings: SamplerSettings) -> None:
        self._settings = settings
        self._logprobs = (logits.float() / settings.temperature).log_softmax(-1)
        if self._logprobs[:, 0].isnan().any():  # one bad logit spoils its whole row
            raise RlqualError(
                "the model's logits are not finite, so it cannot sample. Check its weights, or lower optimizer.lr."
            )
        self._ids: Tensor | None = None  # under a filter: the tokens that the columns stand for, likeliest first
        if settings.filtered:
            self._logprobs, self._ids = _filter(self._logprobs, settings)

    def draw(self, rows: list[int], uniforms: list[float]) -> tuple[list[int], list[float]]:
        """One token and its log-probability for each of `rows`, which may repeat."""
        device = self._logprobs.device
        index = torch.tensor(rows, device=device)
        if self._settings.greedy:
            columns = self._logprobs.argmax(-1)[index]
        else:
            # One search for all draws: each takes the next free slot of its row.
            taken = defaultdict[int, Iterator[int]](itertools.count)
            slots = [next(taken[row]) for row in rows]
            shares = [[0.0] * (max(slots) + 1) for _ in range(len(self._logprobs))]
            for row, slot, uniform in zip(rows, slots, uniforms, strict=True):
                shares[row][slot] = uniform
            cumulative = _mass(self._logprobs).cumsum(-1)
            total = cumulative[:, -1:]
            points = (torch.tensor(shares, dtype=torch.float64, device=device) * total).long().minimum(total - 1)
            columns = torch.searchsorted(cumulative, points, right=True)[index, torch.tensor(slots, device=device)]
        tokens = columns if self._ids is None else self._ids[index, columns]
        return tokens.tolist(), self._logprobs[index, columns].tolist()

    def heads(self, count: int) -> list[Head]:
        """Each row's likeliest tokens; under a filter, its whole support."""
        logprobs, ids = self._logprobs, self._ids
        if ids is None:
            logprobs, ids = logprobs.topk(min(count, logprobs.shape[1]))
        sizes = logprobs.isfinite().sum(-1).tolist()
        return [
            Head(row[:size], values[:size], row[:size] if self._settings.filtered else None)
            for row, values, size in zip(ids.tolist(), logprobs.tolist(), sizes, strict=True)
        ]


def _mass(logprobs: Tensor) -> Tensor:
    """In whole numbers: they add up exactly and in any order, and on CUDA a running sum of floats may not repeat."""
    return logprobs.exp().mul_(_UNIT_MASS).long()


def _filter(logprobs: Tensor, settings: SamplerSettings) -> tuple[Tensor, Tensor]:
    vocabulary = logprobs.shape[1]
    kept, ids = logprobs.topk(min(settings.top_k or 64, vocabulary))
    if settings.top_k:
        kept = kept.double().log_softmax(-1)
    else:  # sort no more of the vocabulary than top-p reaches
        while kept.shape[1] < vocabulary and kept.double().exp().sum(-1).min() < settings.top_p:
            kept, ids = logprobs.topk(min(16 * kept.shape[1], vocabulary))
        kept = kept.double()
    if settings.top_p < 1:
        mass = _mass(kept)
        kept = kept.masked_fill(mass.cumsum(-1) - mass >= int(settings.top_p * _UNIT_MASS), -torch.inf).log_softmax(-1)
    return kept.float(), ids
