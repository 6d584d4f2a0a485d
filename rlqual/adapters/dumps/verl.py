"""verl's rollout dump: a line of JSON for each response, with no group ids or tokens."""

import codecs
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlqual.adapters.dumps import loading
from rlqual.adapters.dumps.loading import Unreadable
from rlqual.adapters.dumps.rollouts import RolloutDump, prompt_id
from rlqual.gates.partial.saved import SavedSample

LONGEST_LINE = 2**26  # characters
_KEYS = {"input", "output", "score"}


def read_responses(path: Path, samples_per_prompt: int | None) -> list[RolloutDump]:
    """Nothing, for a JSONL file of another kind."""
    numbered = path.stem.isascii() and path.stem.isdigit()
    steps: dict[int, dict[str, list[tuple[float | None, str]]]] = defaultdict(lambda: defaultdict(list))
    try:
        for line, row in _rows(path):
            if not (isinstance(row, dict) and row.keys() >= _KEYS):
                if not steps:
                    return []
                raise Unreadable(f"line {line} lacks `input`, `output` or `score`. Check what wrote the file")
            score = None if row["score"] is None else loading.number(row["score"], f"`score` in line {line}")
            step = loading.label(row.get("step"))
            step = step if step is not None else int(path.stem) if numbered else 0
            steps[step][prompt_id(row["input"])].append((score, str(row["output"])))
    except Unreadable:
        if steps or numbered:
            raise
    if numbered and not steps:
        raise Unreadable("it is empty. If the trainer is still writing it, wait; else move it away")
    return [_rollout(step, by_prompt, samples_per_prompt) for step, by_prompt in steps.items()]


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            try:
                if line.strip(" \t\r\n\x1a\ufeff"):
                    yield number, json.loads(line.lstrip("\ufeff"))
            except (ValueError, RecursionError):
                raise Unreadable(
                    f"line {number} is truncated or is not JSON. If the trainer is still writing the file, wait; "
                    "else copy it again, or move it away"
                ) from None


def _rollout(step: int, by_prompt: dict[str, list[tuple[float | None, str]]], size: int | None) -> RolloutDump:
    """A prompt that was drawn twice is split by reward, so that two flat groups never read as a mixed one."""
    common = math.gcd(*map(len, by_prompt.values()))
    size = size or (common if common > 1 else None)
    samples: list[SavedSample] = []
    for prompt, responses in sorted(by_prompt.items()):
        first = samples[-1].group + 1 if samples else 0
        each = size if size and len(responses) % size == 0 else len(responses)
        for at, (score, text) in enumerate(sorted(responses, key=lambda response: (repr(response[0]), response[1]))):
            samples.append(SavedSample(len(samples), first + at // each, prompt, [], [], reward=score, text=text))
    return RolloutDump(step, samples, [None] * len(samples))
