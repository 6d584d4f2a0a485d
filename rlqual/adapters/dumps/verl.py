"""verl's rollout dump: a line of JSON for each response, with no tokens."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlqual.adapters.dumps import archive
from rlqual.adapters.dumps.archive import Unreadable
from rlqual.adapters.dumps.rollout_dump import RolloutDump, prompt_id
from rlqual.evidence.trajectories import Trajectory
from rlqual.streams import UNICODE, detect

LONGEST_LINE = 2**26  # characters
_KEYS = {"input", "output", "score"}
_UID = re.compile(r"(.+)_(\d{1,9})_(\d{1,9})", re.ASCII)  # group, session, and the output's number in the session


class _Response(NamedTuple):
    prompt: str
    truth: str
    score: float | None
    text: str
    uid: re.Match[str] | None


def read_responses(path: Path, samples_per_prompt: int | None) -> list[RolloutDump]:
    """Nothing, for a JSONL file of another kind."""
    numbered = path.stem.isascii() and path.stem.isdigit()
    steps: dict[int, list[_Response]] = defaultdict(list)
    try:
        for line, row in _rows(path):
            if not (isinstance(row, dict) and row.keys() >= _KEYS):
                if not steps:
                    return []
                raise Unreadable(f"line {line} lacks `input`, `output` or `score`. Check what wrote the file")
            score = None if row["score"] is None else archive.number(row["score"], f"`score` in line {line}")
            step = archive.label(row.get("step"))
            step = step if step is not None else int(path.stem) if numbered else 0
            uid = _UID.fullmatch(str(row.get("uid")))
            if not (uid and uid[1].startswith("pad") and not row["input"]):  # verl fills a batch up with such rows
                truth = prompt_id(row.get("gts"))
                steps[step].append(_Response(prompt_id(row["input"]), truth, score, str(row["output"]), uid))
    except Unreadable:
        if steps or numbered:
            raise
    if numbered and not steps:
        raise Unreadable("it is empty. If the trainer is still writing it, wait; else move it away")
    return [_rollout(step, responses, samples_per_prompt) for step, responses in steps.items()]


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as raw:
        encoding = detect(raw, UNICODE).encoding
    with path.open(encoding=encoding, errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            try:
                if line.strip(" \t\r\n\x1a\ufeff"):
                    yield number, json.loads(line.lstrip("\ufeff"))
            except (ValueError, RecursionError):
                raise Unreadable(
                    f"line {number} is truncated or is not JSON. If the trainer is still writing the file, wait; "
                    "else copy it again, or move it away"
                ) from None


def _rollout(step: int, responses: list[_Response], size: int | None) -> RolloutDump:
    named = all(response.uid for response in responses)
    groups = _by_uid(responses) if named else _by_text(responses, size)
    # In an order that two runs share, as their uids are random.
    groups = sorted((sorted(group, key=_order) for group in groups), key=lambda g: (g[0].prompt, list(map(_order, g))))
    placed = [(number, response) for number, group in enumerate(groups) for response in group]
    samples = [
        Trajectory.of([], [], id=at, group=number, prompt_id=response.prompt, reward=response.score, text=response.text)
        for at, (number, response) in enumerate(placed)
    ]
    # One text for a whole batch is what images leave, and may be any number of groups.
    return RolloutDump(step, samples, [None] * len(samples), groups_known=bool(named or size or len(groups) > 1))


def _by_uid(responses: list[_Response]) -> list[list[_Response]]:
    """As in verl's GRPO, the last output of a session stands for it."""
    groups: dict[str, dict[str, _Response]] = defaultdict(dict)
    outputs = sorted((int(each.uid[3]), each.uid[1], each.uid[2], at) for at, each in enumerate(responses) if each.uid)
    for _, group, session, at in outputs:
        first = groups[group].get(session, responses[at])
        groups[group][session] = responses[at]._replace(prompt=first.prompt)
    return [list(sessions.values()) for sessions in groups.values()]


def _by_text(responses: list[_Response], size: int | None) -> list[list[_Response]]:
    """A prompt that was drawn twice is split by reward, so that two flat groups never read as a mixed one."""
    alike = defaultdict(list)
    for response in sorted(responses, key=_order):
        alike[response.prompt, response.truth].append(response)
    common = math.gcd(*map(len, alike.values()))
    size = size or (common if common > 1 else None)
    groups = []
    for same in alike.values():
        each = size if size and len(same) % size == 0 else len(same)
        groups += [same[at : at + each] for at in range(0, len(same), each)]
    return groups


def _order(response: _Response) -> tuple[str, str]:
    return repr(response.score), response.text
