"""Which fields of a source hold the prompt, the answer and the system message."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rlqual.packets.rows import BadRow, from_text
from rlqual.text import suggest

# The first tier with a match decides. Two matches in one tier are for the user to choose between.
PROMPT_TIERS = (
    ("prompt",),
    ("messages", "conversations", "question", "problem", "query", "prompts", "questions"),
    ("instruction", "input", "text"),
)
ANSWER_TIERS = (
    ("answer",),
    ("reward_model.ground_truth",),
    ("ground_truth", "final_answer", "expected_answer", "gold_answer", "correct_answer", "answers"),
    ("solution", "target", "label", "gold", "expected", "reference"),
    ("output", "response", "completion"),
)
_FOLDED_SYSTEM_NAMES = ("system", "systemprompt", "systemmessage")
_ABSENT = object()


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """`Ground Truth` and `ground_truth` are one name."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def _mentions(names: Iterable[str], given: str | None, tiers: Sequence[Sequence[str]]) -> bool:
    wanted = [given, given.partition(".")[0]] if given else [name for tier in tiers for name in tier]
    return not set(map(fold, wanted)).isdisjoint(map(fold, names))


def find_key(record: dict[str, Any], name: str) -> str | None:
    if name in record:
        return name
    matches = [key for key in record if fold(key) == fold(name)]
    if len(matches) > 1:
        raise BadRow(f"both `{matches[0]}` and `{matches[1]}` could be the field `{name}`. Give its exact name")
    return matches[0] if matches else None


def look_up(record: Any, name: str, default: Any = None) -> Any:
    """A field in any letter case. A dot reaches into a nested one, also where a table's cell spells that."""
    record = from_text(record)
    if not isinstance(record, dict):
        return default
    if (key := find_key(record, name)) is not None:
        return record[key]
    outer, dot, inner = name.partition(".")
    return look_up(look_up(record, outer), inner, default) if dot else default


@dataclass(frozen=True)
class Wanted:
    """The fields that the user named. None is found by name, and an empty `system` is none."""

    prompt: str | None
    answer: str | None
    system: str | None
    no_answer: bool

    def header_score(self, names: list[str]) -> int:
        return 2 * _mentions(names, self.prompt, PROMPT_TIERS) + _mentions(names, self.answer, ANSWER_TIERS)


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None
    system: str | None = None


def choose_columns(record: dict[str, Any], wanted: Wanted) -> Columns:
    prompt = _choose(record, wanted.prompt, PROMPT_TIERS, "prompt")
    system = choose_system(record, Columns(prompt, None), wanted)
    if wanted.no_answer or (wanted.answer is None and record.keys() - {system} == {prompt}):
        return Columns(prompt, None)
    tiers = [[name for name in tier if fold(name) != fold(prompt)] for tier in ANSWER_TIERS]
    return Columns(prompt, _choose(record, wanted.answer, tiers, "answer"))


def choose_system(record: dict[str, Any], taken: Columns, wanted: Wanted) -> str | None:
    if wanted.system is not None:
        return _choose(record, wanted.system, (), "system") if wanted.system else None
    used = [fold(name) for name in (taken.prompt, taken.answer) if name]
    found = [name for name in record if fold(name) in _FOLDED_SYSTEM_NAMES and fold(name) not in used]
    return _choose(record, None, [found], "system") if found else None


def _choose(record: dict[str, Any], given: str | None, tiers: Sequence[Sequence[str]], role: str) -> str:
    if given is not None:
        tiers = [[given]]
    for tier in tiers:
        found = [find_key(record, name) or name for name in tier if look_up(record, name, _ABSENT) is not _ABSENT]
        if len(found) > 1:
            raise BadRow(f"both `{found[0]}` and `{found[1]}` could be the {role}. Choose with --{role}-field")
        if found:
            return found[0]
    listed = ", ".join(f"`{name[:40]}`" for name in list(record)[:20])
    if given is not None:
        raise BadRow(f"there is no field `{given}` among {listed}.{suggest(given, record)} Correct --{role}-field")
    otherwise = ", or pass --no-answer if the reward needs none" if role == "answer" else ""
    raise BadRow(f"none of the fields {listed} is a usual name for the {role}. Name it with --{role}-field{otherwise}")
