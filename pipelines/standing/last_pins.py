"""Lets a fingerprint follow what a partition's last run pinned, which no reading of its file can tell.

A run must leave the fingerprint as it found it. So its pins are kept with the mark under which it began, and the mark
stays until something differs from them.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlqual.errors import RlqualError
from rlqual.evidence.codec import read_record, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import PHASES, RunHeader
from rlqual.guard.places import cache_home
from rlqual.pipelines.differences import Differences, compare
from rlqual.pipelines.pins import Pins, pins_record
from rlqual.pipelines.standing import ledger
from rlqual.pipelines.standing.fingerprints import Fingerprint, digest

_PART = "what the job reads"


@dataclass(frozen=True)
class _Last:
    mark: str
    pins: dict[str, Pins]  # by arm


def fingerprint(subject: str) -> Fingerprint:
    last, found = _recall(subject), Differences()
    for pins in last.pins.values():
        compare(pins, Path(pins.home), found)
    mark = digest([last.mark, found.states]) if found.changes else last.mark
    return {_PART: mark} if mark else {}


def remember(subject: str, folder: RunFolder, phase: str) -> None:
    origin, arms = ledger.origin_of(folder), read_record(folder.header, RunHeader).arms
    if phase == PHASES[-1] and origin is not None and not origin.overrides:
        with suppress(RlqualError, OSError):
            pins = {arm: read_record(file, Pins) for arm in arms if (file := pins_record(folder, arm)).exists()}
            if pins or _file(subject).exists():
                write_record(_file(subject), _Last(origin.fingerprint.get(_PART, ""), pins))


def _recall(subject: str) -> _Last:
    with suppress(RlqualError):
        return read_record(_file(subject), _Last)
    return _Last("", {})


def _file(subject: str) -> Path:
    return cache_home() / "rlqual" / "pins" / f"{digest(subject)}.json"
