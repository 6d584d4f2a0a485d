"""A packet's rows; prompts as text or as messages, however a data set spells them; and when two are the same."""

import hashlib
import json
import re
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlqual.packets.values import BadRow, parse_nested

Prompt = str | list[dict[str, str]]

_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\]\s*""", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant"}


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


def as_prompt(value: Any) -> Prompt:
    if isinstance(value, str) and _SPELLED_MESSAGES.fullmatch(value):
        value = parse_nested(value)
        if value is None:
            raise BadRow("the prompt looks like a list of chat messages, but is not valid JSON. Write it as JSON")
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value:
        messages = [_as_message(turn) for turn in value]
        if not any(message["content"].strip() for message in messages):
            raise BadRow("the prompt's messages are empty")
        return messages
    raise BadRow(f"the prompt is {reprlib.repr(value)}, and must be text or a list of chat messages")


def with_system(prompt: Prompt, system: str, advice: str) -> Prompt:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[0]["role"] == "system":
        raise BadRow(f"the prompt has a system message already. {advice}")
    return [{"role": "system", "content": system}, *messages]


def _as_message(turn: Any) -> dict[str, str]:
    message = {key.lower(): item for key, item in turn.items() if item is not None} if isinstance(turn, dict) else {}
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not all(isinstance(item, str) for item in (role, content, *message.values())):
        raise BadRow(f"a chat message needs a `role` and a `content`, and only text; found {reprlib.repr(turn)}")
    return message | {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
