"""Recognises a file by its content, and reads it."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlqual.errors import InputError
from rlqual.launchlogs import documents, trl
from rlqual.launchlogs.model import Launch, Log
from rlqual.launchlogs.scanner import Scanner
from rlqual.launchlogs.stream import Stream, clean
from rlqual.launchlogs.training_args import read_training_args
from rlqual.redaction.sources import of_setting

_SMALL_FILE = 256 << 10  # of which a reader may know all but a secret
_LARGEST_YAML = 4 << 20
_LARGEST_JSON = 128 << 20
_FENCE = re.compile(r"^```\w*(?=\r?$)", re.MULTILINE)
_LOG_LIKE = re.compile(r"pid=\d|Traceback \(most recent|\d\d:\d\d:\d\d|\b(?:INFO|WARNING|ERROR)\b")


def read_log(path: Path) -> Log:
    """Every launch in the file, in file order. A log that shows no config still yields one, which says so."""
    if arguments := read_training_args(path):
        return arguments
    stream = Stream(path)
    pieces = iter(stream)
    start = _take(pieces, _LARGEST_YAML)
    opening = clean(b"".join(start[:2]))
    if opening.startswith("```"):  # copied from a Markdown page
        start = [_FENCE.sub("", clean(piece)).encode() for piece in start]
        opening = clean(b"".join(start[:2]))
    notes: list[str] = []
    if trl.is_trainer_state(opening):
        launches = [trl.read_trainer_state(_whole(path, start, pieces, _LARGEST_JSON))]
    elif documents.is_wandb_config(opening):
        launches = [documents.read_wandb_config(_whole(path, start, pieces, _LARGEST_YAML))]
    else:
        scanner = Scanner(str(path))
        for source in (start, pieces):
            for piece in source:
                scanner.feed(piece)
        launches = scanner.finish() or [_without_records(path, start, scanner.last_line, stream.notes)]
        notes = scanner.ledger.notes
    small = sum(map(len, start)) <= _SMALL_FILE
    secrets = set(of_setting("", "".join(map(clean, start)))) if small else set()
    return Log(str(path), stream.sha256, stream.size, launches, stream.notes + notes, secrets=secrets)


def _take(pieces: Iterator[bytes], limit: int) -> list[bytes]:
    """Pieces up to the first that goes over the limit."""
    taken = []
    while limit >= 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        limit -= len(piece)
    return taken


def _whole(path: Path, start: list[bytes], rest: Iterator[bytes], limit: int) -> str:
    pieces = start + _take(rest, limit)
    if sum(map(len, pieces)) > limit:
        raise InputError(f"{path}: is over {limit >> 20} MB, the limit for this kind of file. Give a smaller one.")
    return "".join(map(clean, pieces))


def _without_records(path: Path, pieces: list[bytes], last_line: int, notes: list[str]) -> Launch:
    start = "".join(map(clean, pieces))
    if sum(map(len, pieces)) <= _LARGEST_YAML and (saved := documents.read_saved_config(start)):
        return saved
    if _LOG_LIKE.search(start):
        return Launch("unknown", 1, last_line)
    problem = "holds no config, launch command or training step" if start.strip() else "is empty"
    raise InputError(
        f"{path}: {'; '.join([problem, *notes])}. Give a console log of SkyRL, verl, slime, Miles, vime or NeMo-RL, "
        "a trainer_state.json, a W&B config.yaml or an rlqual run folder."
    )
