"""Making a packet from a data file."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.files import write_atomically
from rlqual.packets.columns import Wanted
from rlqual.packets.data_sets import find_sources
from rlqual.packets.packet import FORMAT_VERSION, MANIFEST, MAX_FILE_BYTES, SPLITS, Packet, load_packet
from rlqual.packets.reading import Reading
from rlqual.packets.repeats import Repeats
from rlqual.packets.selection import Candidate, Selection
from rlqual.packets.sources import Source, open_source
from rlqual.packets.stored import store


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
        sources, sha256 = find_sources(
            source, split, subset, lambda file: open_source(file, wanted.header_score, encoding)
        )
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
