"""Scores sampled completions and held-out decodes, one unpadded sequence at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.evidence.arrays import Floats, floats, integers
from rlqual.evidence.declaration import Declaration, DeclaredSampling
from rlqual.evidence.replays import WitnessedRollout, WitnessedSample
from rlqual.evidence.trajectories import Trajectory
from rlqual.reference.filters import filter_token, jointly_inside, narrower_filters
from rlqual.reference.tolerances import EPSILON, NOISE_MARGIN, logprob_tolerance
from rlqual.witness.plain import PlainModel, as_index, token_logprobs
from rlqual.witness.temperature import enough_for_a_fit, fit_temperature

NOISE_SEQUENCES = 3

Weights = Mapping[str, Tensor]


def score(plain: PlainModel, samples: Sequence[Trajectory], temperature: float = 1.0, **how: Any) -> list[Floats]:
    """The log-probabilities of the sampled tokens. `how` goes to `PlainModel.run`."""

    def one(sample: Trajectory) -> Floats:
        if not len(sample.sampled):
            return floats([])
        logits = plain.logits(sample.tokens, sample.sampled)
        return floats(token_logprobs(logits, as_index(sample.tokens[sample.sampled]), temperature).tolist())

    return plain.run(lambda _: list(map(one, samples)), **how)


def score_whole(plain: PlainModel, sequences: Sequence[list[int]], noisy: bool = False) -> list[list[float]]:
    """Every token after the first."""
    samples = [Trajectory.of(tokens[:1], tokens[1:]) for tokens in sequences]
    return [scores.tolist() for scores in score(plain, samples, noisy=noisy)]


def largest_gap(some: Sequence[Any], others: Sequence[Any]) -> float:
    """Over as many sequences as both have."""
    pairs = zip(some, others, strict=False)
    return max((float(abs(np.subtract(one, other, dtype=float)).max(initial=0)) for one, other in pairs), default=0.0)


def witness_samples(
    plain: PlainModel,
    samples: Sequence[Trajectory],
    declared: Declaration,
    initial: Weights | None,
    older: Weights | None = None,
    sampler_dtype: str | None = None,
) -> WitnessedRollout:
    """`initial` holds the starting values of the weights that may have moved since; None if they are not kept.

    `older` are the weights that a lagging sampler claims.
    """
    samples = sorted((sample for sample in samples if len(sample.sampled)), key=lambda sample: -len(sample.sampled))
    sampling, temperature = declared.sampling, declared.sampling.temperature
    longest = samples[:NOISE_SEQUENCES]  # run again below, which costs less than holding their logits
    exact = score(plain, longest, temperature)
    noise, narrower = largest_gap(exact, score(plain, longest, temperature, noisy=True)), None
    dtype = plain.dtype if plain.dtype in EPSILON else "float32"
    if sampler_dtype in EPSILON and EPSILON[sampler_dtype] > EPSILON[dtype]:
        rounded = score(PlainModel(plain.model, sampler_dtype), longest, temperature, noisy=True)
        narrower = sampler_dtype, largest_gap(exact, rounded)
    tolerance = logprob_tolerance(*narrower or (dtype, noise))
    at_start = score(plain, samples, temperature, weights=initial) if initial else None

    def under(weights: Weights | None) -> list[WitnessedSample]:
        dropped, slack = None, tolerance
        if declared.model.dropout:
            dropped = score(plain, samples, temperature, weights=weights, dropout=True)
            slack += NOISE_MARGIN * largest_gap(dropped, score(plain, samples, temperature, weights=weights))

        def one(place: int, sample: Trajectory) -> WitnessedSample:
            seen = _witness(plain.logits(sample.tokens, sample.sampled).cpu(), sample, sampling, slack)
            if initial is not None:
                seen = replace(seen, initial=at_start[place] if at_start else seen.logprobs)
            return replace(seen, with_dropout=dropped[place] if dropped else None)

        return plain.run(lambda _: [one(*pair) for pair in enumerate(samples)], weights=weights)

    current, lagged = under(None), None if older is None else under(older)
    recorded = [sample.logprobs for sample in samples if sample.logprobs is not None]
    is_comparable = len(recorded) == len(samples) and not sampling.filtered
    fitted = None
    if is_comparable and largest_gap(recorded, [seen.logprobs for seen in lagged or current]) > tolerance:
        few = samples[: enough_for_a_fit([len(sample.sampled) for sample in samples])]
        logits = plain.run(lambda _: torch.cat([plain.logits(one.tokens, one.sampled) for one in few]), weights=older)
        tokens = np.concatenate([sample.tokens[sample.sampled] for sample in few])
        fitted = fit_temperature(logits, tokens, np.concatenate(recorded[: len(few)]), temperature)
    return WitnessedRollout(noise, current, lagged, fitted, narrower)


def _witness(logits: Tensor, sample: Trajectory, sampling: DeclaredSampling, slack: float) -> WitnessedSample:
    filtered, narrower, tokens = [], [], as_index(sample.tokens[sample.sampled])
    for row, token in zip(logits, tokens.tolist(), strict=True):
        distribution = (row.double() / sampling.temperature).log_softmax(-1).numpy()
        filtered.append(filter_token(distribution, token, sampling.top_k, sampling.top_p, slack))
        narrower.append(narrower_filters(distribution, token, sampling.top_k, sampling.top_p))
    return WitnessedSample(
        sample=sample.id,
        logprobs=token_logprobs(logits, tokens, sampling.temperature).numpy(),
        untempered=token_logprobs(logits, tokens, 1.0).numpy(),
        filtered_low=floats([token.low for token in filtered]),
        filtered_high=floats([token.high for token in filtered]),
        in_support=integers([token.in_support for token in filtered]),
        ranks=floats([token.rank for token in filtered]),
        inside=jointly_inside(narrower),
    )
