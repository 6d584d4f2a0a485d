"""A packet's rows: values from any file format as plain JSON data, prompts as text or messages, and their ids."""

import ast
import datetime
import decimal
import hashlib
import json
import math
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Records = Iterator[tuple[int, Any]]  # each with its position, counted from 1
HeaderScore = Callable[[list[str]], int]  # how much some names look like those of the wanted fields; 0 is not at all

MAX_DEPTH = 32
MAX_ROW_CHARACTERS = 8_000_000
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten the row"
TOO_LARGE = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row"

to_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode

_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE][+-][0-9]{1,2}")  # with a sign, which an id such as 12e3 lacks
_UNPARSABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

Prompt = str | list[dict[str, str]]

_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\]\s*""", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant"}


class BadRow(Exception):
    """What is wrong with a row. Whoever knows its file and line turns this into an InputError."""


class DoubtfulRow(BadRow):
    """A row that may not be what it seems. It is named and left out, and the other rows are frozen."""


def plain(value: Any, depth: int = 0) -> Any:
    """A copy with Unix line ends, and None for NaN, which tables use for a gap."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | decimal.Decimal):
        if math.isinf(value):
            return str(value)
        if math.isnan(value):
            return None
        return int(value) if str(value).lstrip("-").isdigit() else float(value)
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, dict):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    raise BadRow(f"holds a value of type {type(value).__name__}; a packet holds text and numbers. Drop that column")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def from_text(cell: Any) -> Any:
    """The number, truth value, list or mapping that a cell spells, or else the cell. `007` and `1.10` stay text."""
    if not isinstance(cell, str) or not cell or cell[0] not in "-0123456789[{tfTF":
        return cell
    if cell[0] in "[{":
        with suppress(BadRow):
            if (nested := parse_nested(cell)) is not None:
                return nested
        return cell
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    try:
        number = json.loads(cell)
    except ValueError:
        return cell
    return number if repr(number) == cell or _SCIENTIFIC.fullmatch(cell) else cell


def parse_nested(cell: str) -> Any:
    """A list or mapping, as JSON or as pandas prints it. None if the cell holds neither."""
    with suppress(*_UNPARSABLE):
        return plain(json.loads(cell), 1)
    with suppress(*_UNPARSABLE), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(cell.strip().replace("}\n {", "}, {"))  # NumPy prints an array without commas
        if isinstance(value, list | dict) and ("'" in cell or repr(value) == cell):
            return plain(value, 1)
    return None


def neutral(value: Any) -> Any:
    """Parquet and pandas turn 2 into 2.0 in a column that has 2.5, and give a mapping the keys of all the others."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if isinstance(value, dict):
        return {key: neutral(item) for key, item in value.items() if item is not None}
    return list(map(neutral, value)) if isinstance(value, list) else value


def parse_column(values: list[Any]) -> list[Any] | None:
    """Numbers, lists and so on, with None for an empty cell. None if any cell is other text."""
    parsed = [None if value == "" else from_text(value) for value in values]
    return None if any(isinstance(value, str) for value in parsed) else parsed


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
