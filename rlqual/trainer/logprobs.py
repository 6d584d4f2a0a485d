"""The log-probabilities of a micro-batch's completions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlqual.models.forward import forward_loops, forward_states, has_plain_attention, rows_at_once, unwrapped
from rlqual.models.kernels import fast_linears, sparse_tied_embedding
from rlqual.trainer.batches import PaddedBatch, cheapest_layout, padded_layout
from rlqual.trainer.devices import precision

CHUNK_LOGITS = 2**25  # computed at once
KEPT_LOGITS = 2**26  # held for the backward pass; it computes the rest again


@dataclass(frozen=True)
class Scoring:
    """What to compute, and how."""

    temperature: float
    dtype: str = "float32"
    fast: bool = True  # share prefixes and chunk the head, where the architecture allows
    every_loop: bool = False
    entropy: bool = False
    renormalise: bool = False  # over the sampler's support, which is the batch's `head_ids`


@dataclass(frozen=True)
class Scores:
    """Values at padding mean nothing."""

    logprobs: Tensor  # [row, token], or [loop, row, token]
    entropy: Tensor | None = None  # [row, token], of the last loop
    head_logprobs: Tensor | None = None  # [row, token, candidate]
    exit_gates: Tensor | None = None  # [loop, row, token]

    @property
    def last(self) -> Tensor:
        return self.logprobs if self.logprobs.ndim == 2 else self.logprobs[-1]


def score_tokens(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
    inner = unwrapped(model)
    fast = scoring.fast and has_plain_attention(model)
    layout = cheapest_layout(batch, inner.config.hidden_size, inner.dtype) if fast else padded_layout(batch)
    ids, mask, positions, keep = layout.input_ids, layout.attention_mask, layout.position_ids, layout.keep
    computing = precision(scoring.dtype, batch.input_ids.device)
    if not fast:
        with computing:
            outputs = forward_loops(
                model, ids, attention_mask=mask, position_ids=positions, keep=keep, every_loop=scoring.every_loop
            )
        logits = torch.stack(outputs.logits).flatten(1, 2)
        return read_scores(logits, layout.source, batch, scoring, outputs.exit_gates)
    with computing, sparse_tied_embedding(inner), fast_linears(model):
        states, exit_gates = forward_states(model, ids, mask, positions, keep, scoring.every_loop)
    head = functools.partial(_head, inner.get_output_embeddings(), scoring.dtype)
    return read_scores(states.flatten(1, 2), layout.source, batch, scoring, exit_gates, head, inner.config.vocab_size)


def read_scores(
    states: Tensor,  # [loop, source, channel]; logits, if there is no `head`
    source: Tensor,  # [row, token]
    batch: PaddedBatch,
    scoring: Scoring,
    exit_gates: Tensor | None = None,
    head: Callable[[Tensor], Tensor] = lambda logits: logits,
    vocabulary: int | None = None,
) -> Scores:
    wanted = batch.input_ids[:, -source.shape[1] :, None]
    if batch.head_ids is not None:
        wanted = torch.cat([wanted, batch.head_ids.clamp(min=0)], dim=-1)
    real = source >= 0
    needed, place = source[real].unique(return_inverse=True)
    read = functools.partial(_read_chunk, head=head, scoring=scoring)
    found = _in_chunks(read, states[:, needed], place, wanted[real], vocabulary or states.shape[-1])
    values = found.new_zeros(len(states), *source.shape, found.shape[-1])
    values[:, real] = found
    picked, entropy = values[..., :-1], values[-1, ..., -1]
    if scoring.renormalise:
        assert batch.head_ids is not None
        picked, entropy = _over_support(picked, batch.head_ids >= 0)
    return Scores(
        logprobs=picked[..., 0] if scoring.every_loop else picked[-1, ..., 0],
        entropy=entropy if scoring.entropy else None,
        head_logprobs=None if batch.head_ids is None else picked[-1, ..., 1:],
        exit_gates=None if exit_gates is None else nn.functional.pad(exit_gates.flatten(1), (0, 1))[:, source],
    )


def _head(head: nn.Module, dtype: str, states: Tensor) -> Any:
    with precision(dtype, states.device), fast_linears(head):
        return head(states)


def _in_chunks(read: Callable[..., Tensor], states: Tensor, place: Tensor, wanted: Tensor, vocabulary: int) -> Tensor:
    """[loop, entry, value], where entry e reads `wanted[e]` at `states[:, place[e]]`."""
    size = max(1, CHUNK_LOGITS // (len(states) * vocabulary))
    pieces, entries = [], []
    for number, chunk in enumerate(states.split(size, dim=1)):
        inside = (place // size == number).nonzero()[:, 0]
        arguments = chunk, place[inside] % size, wanted[inside]
        again = torch.is_grad_enabled() and (number + 1) * CHUNK_LOGITS > KEPT_LOGITS
        pieces.append(checkpoint(read, *arguments, use_reentrant=False) if again else read(*arguments))
        entries.append(inside)
    return torch.cat(pieces, dim=1)[:, torch.cat(entries).argsort()]


def _read_chunk(
    states: Tensor, place: Tensor, wanted: Tensor, *, head: Callable[[Tensor], Tensor], scoring: Scoring
) -> Tensor:
    """[loop, entry, value]: the wanted log-probabilities, and then the entropy."""
    logits = head(states)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    picked = _Picked.apply(logits, place, wanted, scoring.temperature)  # type: ignore[no-untyped-call]
    entropy = picked.new_zeros(())
    if scoring.entropy and not scoring.renormalise:
        entropy = _entropy((logits[-1] / scoring.temperature).log_softmax(-1))[place]
    return torch.cat([picked, entropy.expand(picked.shape[:2])[..., None]], dim=-1)


class _Picked(torch.autograd.Function):
    """`(logits / temperature).log_softmax(-1)[:, place[:, None], wanted]`, with one tensor of that size, not six."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, place: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, place, wanted)
        ctx.temperature = temperature
        totals = torch.cat([(rows / temperature).logsumexp(-1) for rows in _slices(logits)]).view(logits.shape[:2])
        return logits[:, place[:, None], wanted] / temperature - totals[:, place, None]

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None, None]:
        logits, place, wanted = ctx.saved_tensors
        slopes, gradient = slopes / ctx.temperature, logits.new_empty(logits.shape)
        pulls = logits.new_zeros(*logits.shape[:2], 1).index_add_(1, place, -slopes.sum(-1, keepdim=True))
        for rows, pull, into in zip(_slices(logits), _slices(pulls), _slices(gradient), strict=True):
            torch.mul((rows / ctx.temperature).softmax(-1), pull, out=into)
        loops = torch.arange(len(logits), device=logits.device)[:, None, None]
        return gradient.index_put_((loops, place[:, None], wanted), slopes, accumulate=True), None, None, None


def _slices(values: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.flatten(0, 1).split(rows_at_once(values)))


def _over_support(picked: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    used = used | ~used.any(-1, keepdim=True)  # padding has no support, and must not give NaN
    picked = picked - picked[..., 1:].masked_fill(~used, -torch.inf).logsumexp(-1, keepdim=True)
    return picked, _entropy(picked[-1, ..., 1:].masked_fill(~used, -torch.inf))


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.masked_fill(logprobs == -torch.inf, 0.0)).sum(-1)
