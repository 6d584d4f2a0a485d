"""Aggregations, each as the weight that it gives to every token of a row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlqual.evidence import Floats, Integers

AGGREGATIONS = ("token_mean", "sample_mean", "prompt_mean", "constant", "microbatch_token_mean", "rollout_token_mean")


@dataclass(frozen=True)
class BatchShape:
    """One update over all workers. The arrays are [row]."""

    lengths: Floats  # trained tokens
    groups: Integers
    micro_batches: Integers  # numbered over all workers
    constant_length: int | None = None
    rollout_tokens: float | None = None  # this update's share of its rollout's trainable tokens
    rollouts: "RolloutSizes | None" = None


class RolloutSizes(NamedTuple):
    """Of the rollout that each row is from: [row]."""

    rows: Floats
    trainable: Floats  # tokens
    sampled: Floats


def row_weights(aggregation: str | None, shape: BatchShape) -> Floats | None:
    """None if the aggregation is unknown, or needs a number that `shape` lacks."""
    rows = len(shape.lengths)
    divisor: Floats | float
    if aggregation == "token_mean":
        divisor = max(float(shape.lengths.sum()), 1.0)
    elif aggregation == "sample_mean":
        divisor = rows * np.maximum(shape.lengths, 1)
    elif aggregation == "prompt_mean":
        divisor = mean_of_means_divisor(shape.lengths, shape.groups)
    elif aggregation == "microbatch_token_mean":
        divisor = mean_of_means_divisor(shape.lengths, shape.micro_batches)
    elif aggregation == "constant" and shape.constant_length:
        divisor = float(rows * shape.constant_length)
    elif aggregation == "rollout_token_mean" and shape.rollout_tokens is not None:
        divisor = shape.rollout_tokens or 1.0
    elif aggregation == "token_sum":
        divisor = 1.0
    elif aggregation == "sample_sum":
        divisor = float(rows)
    elif aggregation == "generation_token_mean" and shape.rollouts:  # `rollout_token_mean`, for rows of several
        divisor = np.maximum(shape.rollouts.trainable, 1) * rows / shape.rollouts.rows
    elif aggregation == "generation_sampled_tokens" and shape.rollouts:  # all of them, masked or not
        divisor = np.maximum(shape.rollouts.sampled, 1)
    else:
        return None
    return np.where(shape.lengths > 0, 1 / divisor, 0.0)


def mean_of_means_divisor(lengths: Floats, parts: Integers) -> Floats:
    """Of a mean over parts, each part being a mean over its own tokens."""
    names, part_of_row = np.unique(parts, return_inverse=True)
    tokens = np.bincount(part_of_row, weights=lengths)
    return len(names) * np.maximum(tokens[part_of_row], 1.0)
