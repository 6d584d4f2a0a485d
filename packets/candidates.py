"""From a source's record to a prompt, its answer and its other fields."""

import re
import reprlib
from typing import Any

from rlqual.packets.columns import Columns, find_key, look_up
from rlqual.packets.rows import as_prompt, with_system
from rlqual.packets.selection import Candidate
from rlqual.packets.values import BadRow, DoubtfulRow, plain

# In any language (`#NAME?`, `#WERT!`), a column too narrow for its number, and LibreOffice's own.
_FORMULA_ERROR = re.compile(r"#(N/[AD]|NV|[¡¿]?[A-ZÀ-ÞЁ-Я][A-ZÀ-ÞЁ-Я/0]{2,14}[?!]|#{4,})|Err:\d{3}")
_TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|average):?( ?\(?\d+( rows)?\)?)?")
_NUMBER = re.compile(r"[-\d.,\s]*")


def as_record(value: Any) -> dict[str, Any]:
    """Empty for a blank row."""
    if isinstance(value, DoubtfulRow):
        raise value
    if value is not None and not isinstance(value, dict):
        raise BadRow(f'a row must be an object such as {{"prompt": ..., "answer": ...}}; found {reprlib.repr(value)}')
    record: dict[str, Any] = plain(value or {})
    return {} if all(map(_is_blank, record.values())) else record


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def doubt_spreadsheet_row(record: dict[str, str], columns: Columns) -> None:
    cells = [
        str(look_up(record, name, "")).strip() for name in (columns.prompt, columns.answer, columns.system) if name
    ]
    if cell := next(filter(_FORMULA_ERROR.fullmatch, cells), None):
        raise DoubtfulRow(f"`{cell[:20]}` is a spreadsheet's error. Format the cell as text, and type it again")
    label = next(filter(None, map(str.strip, record.values())))
    if _TOTAL.fullmatch(label) and (cells[0] == label or _NUMBER.fullmatch(cells[0])):
        raise DoubtfulRow(f"`{label}` begins a row of totals")


def as_candidate(record: dict[str, Any], columns: Columns, system: str | None) -> Candidate:
    text = look_up(record, columns.prompt)
    if _is_blank(text):
        raise BadRow(f"the prompt field `{columns.prompt}` is missing or empty. Fill it in, or remove the row")
    prompt = as_prompt(text)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        raise BadRow("the prompt ends with the assistant's reply. Move that message to an `answer` field")
    if system is not None:
        prompt = with_system(prompt, system, "Leave out --system")
    elif columns.system and not _is_blank(own := look_up(record, columns.system)):
        if not isinstance(own, str):
            raise BadRow(f"`{columns.system}` is not text. If it is no system message, pass --system-field ''")
        if prompt[0] != {"role": "system", "content": own}:
            prompt = with_system(prompt, own, f"Pass --system-field '' to keep `{columns.system}` out of it")
    answer = None if columns.answer is None else look_up(record, columns.answer)
    if columns.answer is not None and _is_blank(answer):
        raise BadRow(
            f"the answer field `{columns.answer}` is missing or empty. Fill it in, remove the row, "
            "or pass --no-answer if the reward can do without"
        )
    taken = [find_key(record, name) for name in (columns.prompt, columns.answer) if name is not None]
    reserved = ("prompt",) if columns.answer is None else ("prompt", "answer")
    others = {f"source_{key}" if key in reserved else key: value for key, value in record.items() if key not in taken}
    return Candidate(prompt, answer.strip() if isinstance(answer, str) else answer, others)
