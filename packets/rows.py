"""A packet's rows, and when two prompts count as the same."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Prompt = str | list[dict[str, str]]


@dataclass(frozen=True)
class Row:
    id: str
    prompt: Prompt
    fields: dict[str, Any]
    """Everything but the prompt. The answer is under "answer"."""


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def prompt_key(prompt: str | Sequence[Mapping[str, str]]) -> tuple[tuple[str, str], ...]:
    """Ignores Unicode form and spacing. Text is the same prompt as one user message of it."""
    turns = [("user", prompt)] if isinstance(prompt, str) else [(turn["role"], turn["content"]) for turn in prompt]
    return tuple((role, normalise(text)) for role, text in turns)


def prompt_id(prompt: str | Sequence[Mapping[str, str]]) -> str:
    return hashlib.sha256(json.dumps(prompt_key(prompt)).encode()).hexdigest()[:12]
