"""What a reward is given."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Completion:
    """One sampled response, with the prompt and the other fields of its row."""

    prompt: str | list[dict[str, str]]
    text: str
    token_ids: list[int]
    fields: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False
