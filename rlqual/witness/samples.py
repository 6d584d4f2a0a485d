"""Scores sampled completions and held-out decodes, one unpadded sequence at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from rlqual.evidence.declaration import Declaration, DeclaredSampling
from rlqual.evidence.records import Sample
from rlqual.evidence.replays import WitnessedRollout, WitnessedSample
from rlqual.reference.filters import filter_token, jointly_inside, narrower_filters
from rlqual.reference.tolerances import EPSILON, NOISE_MARGIN, logprob_tolerance
from rlqual.witness.plain import PlainModel, token_logprobs
from rlqual.witness.temperature import enough_for_a_fit, fit_temperature

NOISE_SEQUENCES = 3

Weights = Mapping[str, Tensor]


def score(
    plain: PlainModel,
    sequences: Sequence[tuple[list[int], int]],  # tokens, and the first one to score
    temperature: float = 1.0,
    *,
    weights: Weights | None = None,
    noisy: bool = False,
    dropout: bool = False,
) -> list[list[float]]:
    def one(tokens: list[int], first: int) -> list[float]:
        if first >= len(tokens):
            return []
        return token_logprobs(plain.logits(tokens, first), torch.tensor(tokens[first:]), temperature).tolist()

    return plain.run(
        lambda _: [one(*sequence) for sequence in sequences], weights=weights, noisy=noisy, dropout=dropout
    )


def largest_gap(some: Sequence[list[float]], others: Sequence[list[float]]) -> float:
    """Over as many sequences as both have."""
    gaps = (abs(a - b) for one, other in zip(some, others, strict=False) for a, b in zip(one, other, strict=True))
    return max(gaps, default=0.0)


def witness_samples(
    plain: PlainModel,
    samples: Sequence[Sample],
    declared: Declaration,
    initial: Weights | None,
    older: Weights | None = None,
    sampler_dtype: str | None = None,
) -> WitnessedRollout:
    """`initial` holds the starting values of the weights that may have moved since; None if they are not kept.

    `older` are the weights that a lagging sampler claims.
    """
    samples = sorted((sample for sample in samples if sample.tokens), key=lambda sample: -len(sample.tokens))
    sequences = [(sample.prompt_tokens + sample.tokens, len(sample.prompt_tokens)) for sample in samples]
    sampling, temperature = declared.sampling, declared.sampling.temperature
    longest = sequences[:NOISE_SEQUENCES]  # run again below, which costs less than holding their logits
    exact = score(plain, longest, temperature)
    noise, narrower = largest_gap(exact, score(plain, longest, temperature, noisy=True)), None
    dtype = plain.dtype if plain.dtype in EPSILON else "float32"
    if sampler_dtype in EPSILON and EPSILON[sampler_dtype] > EPSILON[dtype]:
        rounded = score(PlainModel(plain.model, sampler_dtype), longest, temperature, noisy=True)
        narrower = sampler_dtype, largest_gap(exact, rounded)
    tolerance = logprob_tolerance(*narrower or (dtype, noise))
    at_start = score(plain, sequences, temperature, weights=initial) if initial else None

    def under(weights: Weights | None) -> list[WitnessedSample]:
        dropped, slack = None, tolerance
        if declared.model.dropout:
            dropped = score(plain, sequences, temperature, weights=weights, dropout=True)
            slack += NOISE_MARGIN * largest_gap(dropped, score(plain, sequences, temperature, weights=weights))

        def one(place: int, sample: Sample) -> WitnessedSample:
            seen = _witness(plain.logits(*sequences[place]).cpu(), sample, sampling, slack)
            started = at_start[place] if at_start else None if initial is None else seen.logprobs
            return replace(seen, initial=started, with_dropout=dropped[place] if dropped else None)

        return plain.run(lambda _: [one(*pair) for pair in enumerate(samples)], weights=weights)

    current, lagged = under(None), None if older is None else under(older)
    recorded = [sample.logprobs for sample in samples if sample.logprobs is not None]
    fitted = None
    if (
        len(recorded) == len(samples)
        and not sampling.filtered
        and largest_gap(recorded, [s.logprobs for s in lagged or current]) > tolerance
    ):
        count = enough_for_a_fit([len(sample.tokens) for sample in samples])
        logits = plain.run(lambda _: torch.cat([plain.logits(*one) for one in sequences[:count]]), weights=older)
        tokens = [token for sample in samples[:count] for token in sample.tokens]
        fitted = fit_temperature(logits, tokens, list(chain(*recorded[:count])), temperature)
    return WitnessedRollout(noise, current, lagged, fitted, narrower)


def _witness(logits: Tensor, sample: Sample, sampling: DeclaredSampling, slack: float) -> WitnessedSample:
    filtered, narrower, tokens = [], [], torch.tensor(sample.tokens)
    for row, token in zip(logits, sample.tokens, strict=True):
        distribution = (row.double() / sampling.temperature).log_softmax(-1).numpy()
        filtered.append(filter_token(distribution, token, sampling.top_k, sampling.top_p, slack))
        narrower.append(narrower_filters(distribution, token, sampling.top_k, sampling.top_p))
    return WitnessedSample(
        sample=sample.id,
        logprobs=token_logprobs(logits, tokens, sampling.temperature).tolist(),
        untempered=token_logprobs(logits, tokens, 1.0).tolist(),
        filtered_low=[token.low for token in filtered],
        filtered_high=[token.high for token in filtered],
        in_support=[token.in_support for token in filtered],
        ranks=[token.rank for token in filtered],
        inside=jointly_inside(narrower),
    )
