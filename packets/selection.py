"""The chosen rows: the first few distinct prompts in an order that a hash decides."""

import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

from rlqual.packets.columns import fold
from rlqual.packets.rows import Prompt, normalise, prompt_id, prompt_key
from rlqual.packets.values import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, as_text, from_text, neutral, to_json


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
