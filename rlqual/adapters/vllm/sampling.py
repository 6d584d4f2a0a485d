"""vLLM's sampling parameters and outputs, in the terms of the evidence."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlqual.capture.turns import padded
from rlqual.evidence.trajectories import Trajectory

_SUPPRESSING_BIAS = -100
# These reshape the distribution in ways that have no reference. With the value that turns each off.
_OTHER_FILTERS: dict[str, object] = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "bad_words": [],
    "allowed_token_ids": None,
    "structured_outputs": None,
    "structured_outputs_regex": None,
    "guided_decoding": None,
    "guided_decoding_regex": None,
}


def sampling_settings(parameter: Callable[[str], Any]) -> dict[str, Any]:
    """As the fields of `DeclaredSampling`. `parameter` gives None for one that is not set."""
    biases, stops = parameter("logit_bias") or {}, parameter("stop") or []
    others = {name.removesuffix("_regex") for name, off in _OTHER_FILTERS.items() if parameter(name) not in (None, off)}
    others |= {"logit_bias" for bias in biases.values() if bias > _SUPPRESSING_BIAS}
    return {
        "temperature": float(1 if parameter("temperature") is None else parameter("temperature")),
        "top_p": float(parameter("top_p") or 1),
        "top_k": max(0, parameter("top_k") or 0),
        "min_p": float(parameter("min_p") or 0),
        "max_new_tokens": parameter("max_tokens"),
        "stop_strings": [stops] if isinstance(stops, str) else list(stops),
        "suppressed_tokens": sorted(int(token) for token, bias in biases.items() if bias <= _SUPPRESSING_BIAS),
        "other_filters": sorted(others),
    }


def draws_of(requests: Sequence[Any]) -> Iterator[Trajectory]:
    """From `RequestOutput`s."""
    for request in requests:
        for output in request.outputs:
            chosen = zip(output.logprobs or [], output.token_ids, strict=False)
            logprobs = [by_token[token].logprob for by_token, token in chosen]
            support = getattr(getattr(output, "sampling_mask", None), "token_ids", None)
            yield draw(request.prompt_token_ids, output.token_ids, logprobs, support)


def draw(prompt: Any, tokens: Any, logprobs: Sequence[float | None], support: Sequence[Any] | None) -> Trajectory:
    known = [math.nan if value is None else value for value in logprobs] if len(logprobs) == len(tokens) else None
    drawn = Trajectory.of(list(prompt), list(tokens), logprobs=known)
    return drawn if support is None else replace(drawn, candidate_ids=padded(support))
