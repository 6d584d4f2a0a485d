"""Scores sampled completions and held-out decodes, one unpadded sequence at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rlqual.evidence.declaration import DeclaredSampling
from rlqual.evidence.records import Sample
from rlqual.evidence.witnessed import WitnessedRollout, WitnessedSample
from rlqual.reference.filters import filter_token, jointly_inside, narrower_filters
from rlqual.reference.tolerances import logprob_tolerance
from rlqual.witness.plain import PlainModel, token_logprobs

NOISE_SEQUENCES = 3


def score(
    plain: PlainModel,
    sequences: Sequence[tuple[list[int], int]],  # tokens, and the first one to score
    temperature: float = 1.0,
    *,
    weights: Mapping[str, Tensor] | None = None,
    noisy: bool = False,
) -> list[list[float]]:
    def one(tokens: list[int], first: int) -> list[float]:
        if first >= len(tokens):
            return []
        return token_logprobs(plain.logits(tokens, first), torch.tensor(tokens[first:]), temperature).tolist()

    return plain.run(lambda _: [one(*sequence) for sequence in sequences], weights=weights, noisy=noisy)


def largest_gap(some: Sequence[list[float]], others: Sequence[list[float]]) -> float:
    """Over as many sequences as both have."""
    gaps = (abs(a - b) for one, other in zip(some, others, strict=False) for a, b in zip(one, other, strict=True))
    return max(gaps, default=0.0)


def witness_samples(
    plain: PlainModel, samples: Sequence[Sample], sampling: DeclaredSampling, initial: Mapping[str, Tensor] | None
) -> WitnessedRollout:
    """`initial` holds the starting values of the weights that may have moved since; None if they are not kept."""
    samples = sorted((sample for sample in samples if sample.tokens), key=lambda sample: -len(sample.tokens))
    sequences = [(sample.prompt_tokens + sample.tokens, len(sample.prompt_tokens)) for sample in samples]
    temperature = sampling.temperature
    longest = sequences[:NOISE_SEQUENCES]  # run again below, which costs less than holding their logits
    noise = largest_gap(score(plain, longest, temperature), score(plain, longest, temperature, noisy=True))
    slack = logprob_tolerance(plain.dtype, noise)
    at_start = score(plain, sequences, temperature, weights=initial) if initial else None

    def one(place: int, sample: Sample) -> WitnessedSample:
        logits, tokens = plain.logits(*sequences[place]).cpu(), torch.tensor(sample.tokens)
        logprobs = token_logprobs(logits, tokens, temperature).tolist()
        filtered, narrower = [], []
        for row, token in zip(logits, sample.tokens, strict=True):
            distribution = (row.double() / temperature).log_softmax(-1).numpy()
            filtered.append(filter_token(distribution, token, sampling.top_k, sampling.top_p, slack))
            narrower.append(narrower_filters(distribution, token, sampling.top_k, sampling.top_p))
        return WitnessedSample(
            sample=sample.id,
            logprobs=logprobs,
            untempered=token_logprobs(logits, tokens, 1.0).tolist(),
            filtered_low=[token.low for token in filtered],
            filtered_high=[token.high for token in filtered],
            in_support=[token.in_support for token in filtered],
            ranks=[token.rank for token in filtered],
            initial=at_start[place] if at_start else None if initial is None else logprobs,
            inside=jointly_inside(narrower),
        )

    return WitnessedRollout(noise, plain.run(lambda _: [one(*pair) for pair in enumerate(samples)]))
