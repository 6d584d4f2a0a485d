"""A new packet, from a data file or a data set."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.files import write_atomically
from rlqual.packets.candidates import (
    Candidate,
    Repeats,
    Selection,
    as_candidate,
    as_record,
    doubt_spreadsheet_row,
    prompt_hash,
)
from rlqual.packets.columns import Columns, Wanted, choose_columns, choose_system
from rlqual.packets.packet import FORMAT_VERSION, MANIFEST, MAX_FILE_BYTES, SPLITS, Packet, load_packet, store
from rlqual.packets.rows import BadRow, DoubtfulRow, as_text
from rlqual.packets.sources import Source, find_sources

_PROGRESS_EVERY_ROWS = 50_000
_MOST_NAMED = 20


def freeze(
    source: Path,
    out: Path,
    *,
    train: int = 12,
    heldout: int = 8,
    prompt_field: str | None = None,
    answer_field: str | None = None,
    no_answer: bool = False,
    system: str | None = None,
    system_field: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    salt: str = "",
    progress: Callable[[int], None] = lambda rows: None,
    warn: Callable[[str], None] = lambda text: None,
) -> Packet:
    """Writes a packet into `out`. The same rows give the same splits, in any order and any file format."""
    if min(train, heldout) < 1:
        raise InputError(f"--train and --heldout must each be at least 1, not {train} and {heldout}.")
    if no_answer and answer_field is not None:
        raise InputError("--no-answer and --answer-field contradict each other. Keep one.")
    wanted = Wanted(prompt_field, answer_field, system_field, no_answer)
    try:
        sources, sha256 = find_sources(source, split, subset, wanted.header_score, encoding)
    except OSError as error:
        raise InputError(f"{source}: cannot be read: {error.strerror}.") from None
    reading, chosen = _choose(sources, Reading(wanted, system, progress), train + heldout, salt)
    for warning in reading.warnings():
        warn(warning)
    columns = reading.columns
    if columns is None and not reading.left_out:
        raise InputError(f"{source}: has no rows. Expected JSON objects, or a table with a line of column names.")
    if columns is None or len(chosen) < train + heldout:
        besides = f", besides {reading.left_out} left out" if reading.left_out else ""
        raise InputError(
            f"{source}: too few distinct prompts: {len(chosen)} in {reading.rows} rows{besides}, and the packet needs "
            f"{train + heldout} ({train} to train on, {heldout} held out). Add rows, or lower --train and --heldout."
        )
    lines, fields = store(chosen, columns.answer, all(each.typed for each in sources))
    guessed = encoding is None and any(each.encoding == "cp1252" for each in sources)
    if guessed and (word := re.search(r'[^\s"]{0,12}[^\0-\x7f][^\s"]{0,12}', b"".join(lines).decode())):
        warn(f"{source} is not UTF-8, and was read as Windows-1252. If `{word[0]}` looks wrong, pass --encoding.")
    files = dict(zip(SPLITS, (b"".join(lines[:train]), b"".join(lines[train:])), strict=True))
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "rows": dict(zip(SPLITS, (train, heldout), strict=True)),
        "source": {"name": source.name, "sha256": sha256, "rows": reading.rows},
        "options": {"prompt_field": columns.prompt, "answer_field": columns.answer, "system": system, "salt": salt},
        "fields": fields,
    }
    read = {"system_field": columns.system if system is None else None, "split": split, "subset": subset}
    manifest["options"] |= {name: value for name, value in read.items() if value}
    _write(out, files | {MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n"})
    return load_packet(out)


@dataclass
class Reading:
    """One pass over the sources' rows."""

    wanted: Wanted
    system: str | None
    progress: Callable[[int], None]
    disputed: Collection[int] = ()
    """Prompts to leave out, by `prompt_hash`."""
    columns: Columns | None = None
    rows: int = 0
    left_out: int = 0
    named: list[str] = field(default_factory=list)

    def feed(self, sources: list[Source], take: Callable[[Candidate], None]) -> None:
        for source in sources:
            for position, record in source.read():
                try:
                    if candidate := self._candidate(record, source.typed):
                        take(candidate)
                except DoubtfulRow as doubt:
                    self.left_out += 1
                    if len(self.named) < _MOST_NAMED:
                        self.named.append(f"{source.name}, {source.unit} {position} is left out: {doubt}.")
                except BadRow as error:
                    raise InputError(f"{source.name}, {source.unit} {position}: {error}.") from None

    def warnings(self) -> Iterator[str]:
        yield from self.named
        if self.left_out > len(self.named):
            yield f"{self.left_out - len(self.named):,} more rows are left out."
        if self.system is not None and self.columns and self.columns.system:
            yield f"--system takes the place of the field `{self.columns.system}`."

    def _candidate(self, value: object, typed: bool) -> Candidate | None:
        if not (record := as_record(value)):
            return None
        self.columns = self.columns or choose_columns(record, self.wanted)
        if self.columns.system is None and (system := choose_system(record, self.columns, self.wanted)):
            self.columns = replace(self.columns, system=system)  # the first rows may lack it
        if not typed:
            doubt_spreadsheet_row(record, self.columns)
        candidate = as_candidate(record, self.columns, self.system)
        if self.disputed and prompt_hash(candidate) in self.disputed:
            raise DoubtfulRow(
                f"the prompt {as_text(candidate.prompt)[-40:]!r} has the answer {as_text(candidate.answer)[-20:]!r} "
                "here, and another in another row. Keep one"
            )
        self.rows += 1
        if self.rows % _PROGRESS_EVERY_ROWS == 0:
            self.progress(self.rows)
        return candidate


def _choose(sources: list[Source], reading: Reading, size: int, salt: str) -> tuple[Reading, list[Candidate]]:
    """Reads a second time if some prompts prove to have several answers, to name their rows and leave them out."""
    selection, repeats = Selection(size, salt), Repeats()

    def take(candidate: Candidate) -> None:
        selection.offer(candidate)
        repeats.add(candidate)

    reading.feed(sources, take)
    if disputed := repeats.disputed():
        selection, reading = Selection(size, salt), Reading(reading.wanted, reading.system, reading.progress, disputed)
        reading.feed(sources, selection.offer)
    return reading, selection.chosen()


def _write(out: Path, files: dict[str, bytes]) -> None:
    try:
        for name, content in files.items():
            if len(content) > MAX_FILE_BYTES:
                raise InputError(f"{out / name}: over the limit of {MAX_FILE_BYTES >> 20} MiB. Freeze fewer rows.")
            if (out / name).exists() and (out / name).read_bytes() != content:
                raise InputError(f"{out / name}: exists with other content, and is not replaced. Choose another --out.")
        for name, content in files.items():
            write_atomically(out / name, content)
    except OSError as error:
        raise InputError(f"{out}: cannot write a packet there: {error.strerror}. Choose another --out.") from None
