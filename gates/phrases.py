"""Small pieces of the gates' messages."""

from collections.abc import Iterable, Sequence

FROM_LENGTHS = "Build the attention mask from lengths; comparing with the pad id hides real tokens that share it."
NO_OLD_LOGPROBS = "a rollout serves several updates, and no old log-probabilities were recorded"


def some(items: Iterable[object], limit: int = 4, separator: str = ", ") -> str:
    names = [str(item) for item in items]
    return separator.join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def short(value: object) -> str:
    """A digest by its first digits; anything else as it is."""
    text = str(value).removeprefix("sha256:")
    return text[:12] if len(text) == 64 and text.isalnum() else text[:160]


def token_difference(tokens: Sequence[int], expected: Sequence[int]) -> str:
    """What `tokens` have, against `expected`."""
    tokens, expected = list(tokens), list(expected)
    if tokens[1:] == expected:
        return f"an extra BOS or other leading token (id {tokens[0]})"
    if tokens == expected[1:]:
        return f"a missing BOS or other leading token (id {expected[0]})"
    if len(tokens) < len(expected) and tokens in (expected[: len(tokens)], expected[len(expected) - len(tokens) :]):
        return f"a cut from {len(expected)} tokens to {len(tokens)}"
    at = next((i for i, (a, b) in enumerate(zip(tokens, expected, strict=False)) if a != b), len(expected))
    return f"the ids {tokens[at : at + 3]} for {expected[at : at + 3]}, first at position {at}"
