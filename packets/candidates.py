"""From a source's records to candidates for rows, and to the first few distinct ones in an order set by a hash."""

import hashlib
import re
import reprlib
from array import array
from dataclasses import dataclass
from typing import Any

from rlqual.packets.columns import Columns, find_key, fold, look_up
from rlqual.packets.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    DoubtfulRow,
    Prompt,
    as_prompt,
    as_text,
    from_text,
    neutral,
    normalise,
    plain,
    prompt_id,
    prompt_key,
    to_json,
    with_system,
)

# In any language (`#NAME?`, `#WERT!`), a column too narrow for its number, and LibreOffice's own.
_FORMULA_ERROR = re.compile(r"#(N/[AD]|NV|[¡¿]?[A-ZÀ-ÞЁ-Я][A-ZÀ-ÞЁ-Я/0]{2,14}[?!]|#{4,})|Err:\d{3}")
_TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|average):?( ?\(?\d+( rows)?\)?)?")
_NUMBER = re.compile(r"[-\d.,\s]*")


@dataclass(frozen=True)
class Candidate:
    prompt: Prompt
    answer: Any
    others: dict[str, Any]

    def content(self) -> bytes:
        """The same for the same data in any format: types, spacing, empty cells and names' case play no part."""
        others = sorted((fold(name), untyped(value)) for name, value in self.others.items() if value not in (None, ""))
        text = to_json([self._normalised_prompt(), untyped(self.answer), others])
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRow(f"{TOO_LARGE}. Shorten or remove it")
        try:
            return text.encode()
        except UnicodeEncodeError:
            raise BadRow("holds half of a Unicode surrogate pair, which is not text. Correct or remove it") from None

    def _normalised_prompt(self) -> Prompt:
        if isinstance(self.prompt, str):
            return normalise(self.prompt)
        return [message | {"content": normalise(message["content"])} for message in self.prompt]

    def spelling(self) -> str:
        return to_json([self.prompt, self.answer, self.others])


def untyped(value: Any) -> str:
    return normalise(as_text(neutral(from_text(value))))


class Selection:
    """Holds at most twice `size` rows, however many are offered, and in whichever order."""

    def __init__(self, size: int, salt: str) -> None:
        self._size = size
        self._salt = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        self._best: dict[str, tuple[bytes, Candidate]] = {}
        self._cut: bytes | None = None

    def offer(self, candidate: Candidate) -> None:
        rank = hashlib.sha256(self._salt + candidate.content()).digest()
        if self._cut is not None and rank > self._cut:
            return
        key = prompt_id(candidate.prompt)
        held = self._best.get(key)
        if held is None or rank < held[0] or (rank == held[0] and candidate.spelling() < held[1].spelling()):
            self._best[key] = rank, candidate
        if len(self._best) > 2 * self._size:
            self._best = dict(self._leaders())
            self._cut = max(rank for rank, _ in self._best.values())

    def chosen(self) -> list[Candidate]:
        return [candidate for _, (_, candidate) in self._leaders()]

    def _leaders(self) -> list[tuple[str, tuple[bytes, Candidate]]]:
        return sorted(self._best.items(), key=lambda item: item[1][0])[: self._size]


class Repeats:
    """Finds the prompts that a source gives several answers, in 16 bytes a row."""

    def __init__(self) -> None:
        self._prompts, self._answers = array("q"), array("q")

    def add(self, candidate: Candidate) -> None:
        self._prompts.append(prompt_hash(candidate))
        self._answers.append(hash(untyped(candidate.answer)))

    def disputed(self) -> set[int]:
        import numpy as np

        order = np.argsort(self._prompts)
        prompts, answers = np.asarray(self._prompts)[order], np.asarray(self._answers)[order]
        return set(prompts[1:][(prompts[1:] == prompts[:-1]) & (answers[1:] != answers[:-1])].tolist())


def prompt_hash(candidate: Candidate) -> int:
    return hash(prompt_key(candidate.prompt))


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
