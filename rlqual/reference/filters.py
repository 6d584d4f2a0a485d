"""Min-p, top-k and then top-p, for log-probabilities that are known only up to rounding."""

from typing import NamedTuple

import numpy as np

from rlqual.evidence import Floats

COMMON_TOP_K = (1, 10, 20, 40, 50, 64, 100)
COMMON_TOP_P = (0.8, 0.9, 0.95)


class Filtered(NamedTuple):
    low: float  # bounds on the token's log-probability after the filter
    high: float
    in_support: bool
    rank: float  # the filtered mass of likelier tokens, plus half its own


def filter_token(logprobs: Floats, token: int, top_k: int, top_p: float, slack: float, min_p: float = 0.0) -> Filtered:
    """`logprobs` is [vocabulary], each within `slack` of what the sampler had."""
    own = float(logprobs[token])
    if own == -np.inf:
        return Filtered(own, own, False, 1.0)
    if top_p >= 1 and top_k <= 0 and not min_p:
        return Filtered(own, own, True, float(np.exp(logprobs[logprobs > own]).sum() + np.exp(own) / 2))

    falling = -np.sort(-logprobs)
    mass = np.concatenate([[0.0], np.cumsum(np.exp(falling))])  # of the first n
    surely_above = np.searchsorted(-falling, -(falling + 2 * slack), side="left")
    maybe_above = np.searchsorted(-falling, -(falling - 2 * slack), side="right") - 1
    k = min(top_k, len(falling)) if top_k > 0 else len(falling)
    surely, maybe, exactly = maybe_above < k, surely_above < k, np.arange(len(falling)) < k
    fewest = k
    if min_p:
        edge = falling[0] + np.log(min_p)
        surely, maybe = surely & (falling >= edge + 2 * slack), maybe & (falling >= edge - 2 * slack)
        exactly &= falling >= edge
        k, fewest = int(exactly.sum()), max(1, int(surely.sum()))
    if top_p < 1:
        margin = np.exp(2 * slack)
        least, most = mass[fewest], mass[maybe.sum()]  # a tie at the k-th place may keep more than k
        surely &= (mass[maybe_above + 1] - np.exp(falling)) * margin < top_p * least
        maybe &= mass[surely_above] <= top_p * most * margin
        exactly &= mass[:-1] < top_p * mass[k]

    place = int(np.searchsorted(-falling, -own, side="left"))
    smallest = mass[surely.sum()] + (0.0 if surely[place] else np.exp(own))
    rank = min(1.0, (mass[place] + np.exp(own) / 2) / mass[exactly.sum()])
    low, high = own - np.log(mass[maybe.sum()]), own - np.log(smallest)
    return Filtered(float(low), float(high), bool(maybe[place]), float(rank))


def narrower_filters(logprobs: Floats, token: int, top_k: int, top_p: float, min_p: float = 0.0) -> dict[str, float]:
    """Common default filters that would have let `token` through, each with the log of the mass that it keeps.

    That is the chance that a fair draw under the declared filter also stays inside it.
    """
    mass = np.cumsum(np.exp(-np.sort(-logprobs)))
    if min_p:
        top_k = min(top_k or len(mass), int((logprobs >= logprobs.max() + np.log(min_p)).sum()))
    declared = mass[min(top_k or len(mass), len(mass)) - 1]

    def nucleus(share: float) -> int:
        return int(np.searchsorted(mass, share * declared)) + 1

    kept = {f"top_k {k}": k for k in COMMON_TOP_K} | {f"top_p {p}": nucleus(p) for p in COMMON_TOP_P}
    support = min(nucleus(top_p), top_k or len(mass), len(mass))
    likelier = int((logprobs > logprobs[token]).sum())
    return {
        name: float(np.log(mass[min(n, support) - 1] / mass[support - 1])) for name, n in kept.items() if likelier < n
    }


def jointly_inside(draws: list[dict[str, float]]) -> dict[str, float]:
    """The filters that all draws stayed inside, each with the log of the chance of that."""
    return {name: sum(draw[name] for draw in draws) for name in draws[0] if all(name in draw for draw in draws)}
