"""Checks of what score centering needs from a sampler: its settings at start-up, and its record of each token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlqual.errors import InputError

_MASS_TOLERANCE = 1e-5


class CenteringError(InputError):
    """`rule` names the broken rule."""

    def __init__(self, rule: str, problem: str) -> None:
        super().__init__(rule, problem)
        self.rule = rule

    def __str__(self) -> str:
        return f"score centering: {self.args[1]} [{self.rule}]"


def validate_score_centering(
    *,
    candidate_count: int = 128,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    tis_clip: float = 2.0,
    mis_low: float = 0.5,
    mis_high: float = 5.0,
    chat_endpoint: bool = False,
    router_top_logprobs_cap: int | None = 20,
) -> None:
    """Raises CenteringError for a configuration, of any framework, under which score centering cannot be exact.

    Call it again with a request's own sampling overrides. The last two arguments describe a router in front of the
    sampler that caps `top_logprobs` on chat requests.
    """
    if candidate_count < 1:
        raise CenteringError("bad_candidate_count", f"record at least 1 candidate a token, not {candidate_count}.")
    if not 0 < temperature < math.inf or min_p != 0:
        raise CenteringError(
            "bad_sampling", f"it needs a temperature above 0 and min_p = 0, not {temperature} and {min_p}."
        )
    if not (0 < tis_clip < math.inf and 0 < mis_low <= mis_high < math.inf):
        raise CenteringError(
            "bad_weight_bounds",
            f"it needs a finite TIS cap above 0 and finite MIS bounds with 0 < low <= high, not {tis_clip} and "
            f"[{mis_low}, {mis_high}].",
        )
    if top_p < 1 or top_k > 0:
        if not 0 < top_k <= candidate_count:
            raise CenteringError(
                "support_not_bounded",
                f"with a filter, set top_k from 1 to {candidate_count}, so that the whole support can be recorded.",
            )
    elif chat_endpoint and router_top_logprobs_cap is not None and candidate_count > router_top_logprobs_cap:
        raise CenteringError(
            "router_cap",
            f"the router gives at most {router_top_logprobs_cap} candidates on chat requests, not {candidate_count}. "
            "Ask for fewer, or use another endpoint.",
        )


@dataclass(frozen=True)
class Head:
    """The candidates at one generated token, without padding."""

    ids: list[int]
    logprobs: list[float]
    support: list[int] | None = None  # what a filter left to draw from


def check_head(token: int, logprob: float, head: Head, *, filtered: bool, limit: int) -> None:
    support = head.support or []
    if not head.ids or len(head.ids) != len(head.logprobs) or (filtered and head.support is None):
        raise CenteringError("missing_candidates", "a generated token lacks its candidates or its support.")
    if not all(type(value) is int and value >= 0 for value in [token, *head.ids, *support]):
        raise CenteringError("bad_token_id", "a token id is not a whole number from 0.")
    if len(set(head.ids)) < len(head.ids) or len(set(support)) < len(support):
        raise CenteringError("duplicate_id", "a token is listed twice among the candidates or in the support.")
    if filtered and len(support) > limit:
        raise CenteringError(
            "support_exceeds_candidates", f"the support has {len(support)} tokens. Record more than {limit} candidates."
        )
    if filtered and set(support) != set(head.ids):
        raise CenteringError("support_mismatch", "the candidates are not the tokens of the support.")
    if not all(value <= 0 for value in [logprob, *head.logprobs]):
        raise CenteringError("bad_mass", "a log-probability is positive or NaN.")
    mass = sum(map(math.exp, head.logprobs))
    if mass > 1 + _MASS_TOLERANCE or (filtered and mass < 1 - _MASS_TOLERANCE):
        raise CenteringError("bad_mass", f"the candidates' probabilities add up to {mass:.6f}.")
    if token not in head.ids:
        if filtered:
            raise CenteringError("sampled_outside_support", f"the sampled token {token} is not in the support.")
    elif not abs(head.logprobs[head.ids.index(token)] - logprob) <= _MASS_TOLERANCE * (1 + abs(logprob)):
        raise CenteringError(
            "sampled_logprob_mismatch",
            "the sampled token has two log-probabilities. Record both after temperature and filter.",
        )


def append_turn(
    stored: Sequence[Head],
    tokens: Sequence[int],
    logprobs: Sequence[float],
    heads: Sequence[Head] | None,
    *,
    filtered: bool,
    limit: int,
) -> list[Head]:
    """The stored heads and a new turn's, checked. A turn that generated nothing adds nothing."""
    if not tokens:
        return list(stored)
    if heads is None or len(heads) != len(tokens):
        raise CenteringError(
            "missing_candidates", f"{len(tokens)} tokens came with {len(heads or ())} candidate lists."
        )
    for token, logprob, head in zip(tokens, logprobs, heads, strict=True):
        check_head(token, logprob, head, filtered=filtered, limit=limit)
    return [*stored, *heads]
