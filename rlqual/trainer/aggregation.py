"""Aggregations, as a weight for each token of a sample. Weights span the whole update, so micro-batches add up."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from rlqual.recipe.schema import Objective


@dataclass(frozen=True)
class Count:
    """One sample of an update: where it is trained, and on how many tokens."""

    sample: int
    group: int
    worker: int
    micro_batch: int
    tokens: int


def token_weights(counts: Sequence[Count], objective: Objective) -> list[float]:
    """`counts` covers every worker."""
    if objective.aggregation == "constant":
        assert objective.constant_length is not None
        return [1 / (len(counts) * objective.constant_length) if count.tokens else 0.0 for count in counts]
    pool_of = _POOLS[objective.aggregation]
    tokens: Counter[Hashable] = Counter()
    for count in counts:
        tokens[pool_of(count)] += count.tokens
    return [1 / (len(tokens) * tokens[pool_of(count)]) if count.tokens else 0.0 for count in counts]


# Each of these is a mean over the tokens of a pool, and then over the pools.
_POOLS: dict[str, Callable[[Count], Hashable]] = {
    "token_mean": lambda _: None,
    "sample_mean": lambda count: count.sample,
    "prompt_mean": lambda count: count.group,
    "microbatch_token_mean": lambda count: (count.worker, count.micro_batch),
}
