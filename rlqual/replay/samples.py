"""Scores sampled completions, unpadded, under whichever version the model holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.evidence.arrays import Floats, floats, integers
from rlqual.evidence.declaration import Declaration, DeclaredSampling
from rlqual.evidence.replays import ReplayedRollout, ReplayedSample
from rlqual.evidence.trajectories import Trajectory
from rlqual.models.forward import as_index, forward_any, rows_at_once, token_logprobs
from rlqual.models.rounding import NOISE_SEQUENCES, gaps, largest_gap
from rlqual.reference.filters import Filtered, filter_token, jointly_inside, narrower_filters
from rlqual.reference.tolerances import EPSILON, NOISE_MARGIN, logprob_tolerance
from rlqual.replay.plain import PlainModel
from rlqual.replay.rivals import hidden_token, sampler_filter
from rlqual.replay.temperature import enough_for_a_fit, fit_temperature


def score(
    plain: PlainModel, samples: Sequence[Trajectory], temperature: float, renormalised: bool = False, **how: Any
) -> list[Floats]:
    """The log-probabilities of the sampled tokens. `how` goes to `PlainModel.running`."""

    def one(sample: Trajectory, logits: Tensor) -> Floats:
        if renormalised and sample.candidate_ids is not None:
            logits = within(logits, as_index(sample.candidate_ids))
        return floats(token_logprobs(logits, as_index(sample.tokens[sample.sampled]), temperature).tolist())

    with plain.running(**how):
        return list(map(one, samples, _logits(plain, samples, stacked=not how)))


def _logits(plain: PlainModel, samples: Sequence[Trajectory], stacked: bool = True) -> Iterator[Tensor]:
    for (length, _), run in groupby(samples, lambda sample: (len(sample.tokens), sample.sampled.tobytes())):
        alike, size = list(run), plain.rows_at_once(length) if stacked else 1
        for at in range(0, len(alike), size):
            tokens = as_index(np.stack([sample.tokens for sample in alike[at : at + size]]))
            yield from forward_any(plain.model, tokens, as_index(alike[0].sampled - 1)).logits[-1].float()


def within(logits: Tensor, support: Tensor) -> Tensor:
    """`support` is [token, candidate], with -1 in unused slots."""
    support = support.to(logits.device)
    is_kept = torch.zeros_like(logits).scatter_add(1, support.clamp(min=0), (support >= 0).float()) > 0
    return logits.masked_fill(~is_kept, -1e30)


def replay_samples(
    plain: PlainModel, samples: Sequence[Trajectory], declared: Declaration, sampler_dtype: str | None
) -> ReplayedRollout:
    """The samples come longest first, and each has a sampled token."""
    sampling, temperature = declared.sampling, declared.sampling.temperature
    longest = samples if plain.is_routed else samples[:NOISE_SEQUENCES]
    exact = score(plain, longest, temperature)  # run again below, which costs less than holding their logits
    dtype = plain.dtype if plain.dtype in EPSILON else "float32"
    moved = gaps(exact, score(plain, longest, temperature, rounding=dtype, jitter=True))
    noise, narrower = float(moved.max(initial=0)), None
    if sampler_dtype in EPSILON and EPSILON[sampler_dtype] > EPSILON[dtype]:
        rounded = score(plain, longest, temperature, rounding=sampler_dtype, jitter=True)
        narrower = sampler_dtype, largest_gap(exact, rounded)
    tolerance = slack = logprob_tolerance(*narrower or (dtype, noise))
    dropped = score(plain, samples, temperature, dropout=True) if declared.model.dropout else None
    if dropped:
        slack += NOISE_MARGIN * largest_gap(dropped, score(plain, samples, temperature))
    with plain.running():
        seen = [_replay(*pair, sampling, slack) for pair in zip(_logits(plain, samples), samples, strict=True)]
    if dropped:
        seen = [replace(one, with_dropout=own) for one, own in zip(seen, dropped, strict=True)]

    if declared.objective.renormalised:
        supported = score(plain, samples, temperature, renormalised=True)
        seen = [replace(one, renormalised=own) for one, own in zip(seen, supported, strict=True)]

    recorded = [sample.logprobs for sample in samples if sample.logprobs is not None and not sampling.raw_logprobs]
    is_comparable = len(recorded) == len(samples) and not sampling.filtered
    fitted = None
    if is_comparable and largest_gap(recorded, [one.logprobs for one in seen]) > tolerance:
        few = samples[: enough_for_a_fit([len(sample.sampled) for sample in samples])]
        with plain.running():
            logits = torch.cat(list(_logits(plain, few)))
        tokens = np.concatenate([sample.tokens[sample.sampled] for sample in few])
        fitted = fit_temperature(logits, tokens, np.concatenate(recorded[: len(few)]), temperature)
    found = ReplayedRollout(noise, seen, None, fitted, narrower)
    if len(recorded) == len(samples) and not (fitted or sampling.logprobs_before_filter):
        found = _with_rivals(plain, samples, found, sampling, slack)
    mean_noise = float(moved.mean()) if plain.is_routed and len(moved) else None
    return replace(found, mean_noise=mean_noise)


def _with_rivals(
    plain: PlainModel, samples: Sequence[Trajectory], found: ReplayedRollout, sampling: DeclaredSampling, limit: float
) -> ReplayedRollout:
    off = [
        sample
        for sample, seen in zip(samples, found.samples, strict=True)
        if largest_gap([sample.logprobs], [np.clip(floats(sample.logprobs), seen.filtered_low, seen.filtered_high)])
        > limit
    ]
    if not off:
        return found
    hidden = hidden_token(plain, off[0].tokens, off[0].sampled, floats(off[0].logprobs), sampling, limit)
    few = off[: enough_for_a_fit([len(sample.sampled) for sample in off])]
    return replace(found, hidden_token=hidden, filter=sampler_filter(plain, few, sampling.temperature, limit))


def _replay(logits: Tensor, sample: Trajectory, sampling: DeclaredSampling, slack: float) -> ReplayedSample:
    tokens, suppressed = as_index(sample.tokens[sample.sampled]), as_index(sampling.suppressed_tokens)
    top_k, top_p, min_p, size = sampling.top_k, sampling.top_p, sampling.min_p, rows_at_once(logits)

    def tempered(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        for rows, drawn in zip(logits.split(size), tokens.split(size), strict=True):
            allowed = (rows.to(dtype) / sampling.temperature).index_fill_(1, suppressed.to(rows.device), -np.inf)
            yield allowed.log_softmax(-1), drawn.to(rows.device)

    def draws() -> Iterator[tuple[Floats, int]]:
        for logprobs, drawn in tempered(torch.float64):
            yield from zip(logprobs.cpu().numpy(), drawn.tolist(), strict=True)

    if top_p < 1 or top_k > 0 or min_p:
        filtered = [filter_token(*draw, top_k, top_p, slack, min_p) for draw in draws()]
    else:
        filtered = [token for rows in tempered(torch.float32) for token in _unfiltered(*rows)]
    return ReplayedSample(
        sample=sample.id,
        logprobs=token_logprobs(logits, tokens, sampling.temperature).cpu().numpy(),
        untempered=token_logprobs(logits, tokens, 1.0).cpu().numpy(),
        filtered_low=floats([token.low for token in filtered]),
        filtered_high=floats([token.high for token in filtered]),
        in_support=integers([token.in_support for token in filtered]),
        ranks=floats([token.rank for token in filtered]),
        inside=jointly_inside(narrower_filters(*draw, top_k, top_p, min_p) for draw in draws()),
    )


def _unfiltered(logprobs: Tensor, drawn: Tensor) -> list[Filtered]:
    """As `filter_token` without a filter, which needs no sorting."""
    own = logprobs.gather(1, drawn[:, None])
    ranks = logprobs.exp().masked_fill_(logprobs <= own, 0.0).sum(1) + own[:, 0].exp() / 2
    pairs = zip(own[:, 0].tolist(), ranks.tolist(), strict=True)
    return [Filtered(logprob, logprob, logprob > -np.inf, min(1.0, rank)) for logprob, rank in pairs]
