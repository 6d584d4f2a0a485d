"""Min-p, top-k and then top-p, for log-probabilities that are known only up to rounding."""

import bisect
from collections.abc import Callable, Iterable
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

    falling = -np.sort(-logprobs)
    mass = np.concatenate([[0.0], np.cumsum(np.exp(falling))])  # of the first n
    rising, k = -falling, min(top_k, len(falling)) if top_k > 0 else len(falling)

    def surely_above(at: int) -> int:
        return int(rising.searchsorted(rising[at] - 2 * slack, side="left"))

    def maybe_above(at: int) -> int:
        return int(rising.searchsorted(rising[at] + 2 * slack, side="right")) - 1

    def leading(most: int, is_kept: Callable[[int], bool]) -> int:
        """Every filter keeps some first tokens, so a search finds how many."""
        return bisect.bisect_left(range(most), True, key=lambda at: not is_kept(at))

    surely, maybe = leading(k, lambda at: maybe_above(at) < k), leading(len(falling), lambda at: surely_above(at) < k)
    exactly = fewest = k
    if min_p:
        edge = falling[0] + np.log(min_p)
        surely = leading(surely, lambda at: falling[at] >= edge + 2 * slack)
        maybe = leading(maybe, lambda at: falling[at] >= edge - 2 * slack)
        exactly, fewest = leading(exactly, lambda at: falling[at] >= edge), max(1, surely)
    if top_p < 1:
        margin = np.exp(2 * slack)
        least, most, whole = mass[fewest], mass[maybe], mass[exactly]  # a tie at the k-th place may keep more than k
        surely = leading(surely, lambda at: (mass[maybe_above(at) + 1] - np.exp(falling[at])) * margin < top_p * least)
        maybe = leading(maybe, lambda at: mass[surely_above(at)] <= top_p * most * margin)
        exactly = leading(exactly, lambda at: mass[at] < top_p * whole)

    place = int(rising.searchsorted(-own, side="left"))
    smallest = mass[surely] + (0.0 if place < surely else np.exp(own))
    rank = min(1.0, (mass[place] + np.exp(own) / 2) / mass[exactly])
    return Filtered(float(own - np.log(mass[maybe])), float(own - np.log(smallest)), place < maybe, float(rank))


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


def jointly_inside(draws: Iterable[dict[str, float]]) -> dict[str, float]:
    """The filters that all draws stayed inside, each with the log of the chance of that. It stops at none."""
    later = iter(draws)
    inside = next(later)
    while inside and (draw := next(later, None)) is not None:
        inside = {name: chance + draw[name] for name, chance in inside.items() if name in draw}
    return inside
