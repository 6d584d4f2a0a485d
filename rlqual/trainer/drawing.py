"""From logits to tokens: temperature, then top-k, then top-p, then one uniform number for each draw."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rlqual.errors import RlqualError
from rlqual.trainer.candidates import Head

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


class NextToken:
    """The next token's distribution for each row of [row, vocab] logits."""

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
