"""Making a packet from a data file."""

import hashlib
import json
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.files import sha256_file, write_atomically
from rlqual.packets.columns import ANSWER_TIERS, PROMPT_TIERS, Columns, choose_columns, find_key, look_up, mentions
from rlqual.packets.packet import FORMAT_VERSION, MANIFEST, MAX_FILE_BYTES, SPLITS, Packet, load_packet
from rlqual.packets.prompts import as_prompt, with_system
from rlqual.packets.selection import Candidate, Selection
from rlqual.packets.sources import open_source
from rlqual.packets.stored import store
from rlqual.packets.values import BadRow, plain

_PROGRESS_EVERY_ROWS = 50_000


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
    salt: str = "",
    progress: Callable[[int], None] | None = None,
) -> Packet:
    """Writes a packet into `out`. The same rows give the same splits, in any order and any file format."""
    if min(train, heldout) < 1:
        raise InputError(f"--train and --heldout must each be at least 1, not {train} and {heldout}.")
    if no_answer and answer_field is not None:
        raise InputError("--no-answer and --answer-field contradict each other. Keep one.")

    def header_score(names: list[str]) -> int:
        return 2 * mentions(names, prompt_field, PROMPT_TIERS) + mentions(names, answer_field, ANSWER_TIERS)

    selection = Selection(train + heldout, salt)
    columns, count = None, 0
    try:
        opened = open_source(source, header_score)
        for position, record in opened.records:
            try:
                if not (record := _as_record(record)):
                    continue
                columns = columns or choose_columns(record, prompt_field, answer_field, no_answer)
                selection.offer(_as_candidate(record, columns, system))
            except BadRow as error:
                problem = str(error) if str(error).endswith("?") else f"{error}."
                raise InputError(f"{source}, {opened.unit} {position}: {problem}") from None
            count += 1
            if progress and count % _PROGRESS_EVERY_ROWS == 0:
                progress(count)
        source_sha256 = sha256_file(source)
    except OSError as error:
        raise InputError(f"{source}: cannot be read: {error.strerror}.") from None
    if columns is None:
        raise InputError(f"{source}: has no rows. Expected JSON objects, or a table with a line of column names.")
    chosen = selection.chosen()
    if len(chosen) < train + heldout:
        raise InputError(
            f"{source}: too few distinct prompts: {len(chosen)} in {count} rows, and the packet needs "
            f"{train + heldout} ({train} to train on, {heldout} held out). Add rows, or lower --train and --heldout."
        )
    lines, fields = store(chosen, columns.answer, opened.typed)
    files = dict(zip(SPLITS, (b"".join(lines[:train]), b"".join(lines[train:])), strict=True))
    manifest = {
        "format_version": FORMAT_VERSION,
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "rows": dict(zip(SPLITS, (train, heldout), strict=True)),
        "source": {"name": source.name, "sha256": source_sha256, "rows": count},
        "options": {"prompt_field": columns.prompt, "answer_field": columns.answer, "system": system, "salt": salt},
        "fields": fields,
    }
    _write(out, files | {MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n"})
    return load_packet(out)


def _as_record(value: Any) -> dict[str, Any]:
    """Empty for a blank row."""
    if value is not None and not isinstance(value, dict):
        raise BadRow(f'a row must be an object such as {{"prompt": ..., "answer": ...}}; found {reprlib.repr(value)}')
    record: dict[str, Any] = plain(value or {})
    return {} if all(map(_is_blank, record.values())) else record


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_candidate(record: dict[str, Any], columns: Columns, system: str | None) -> Candidate:
    text = look_up(record, columns.prompt)
    if _is_blank(text):
        raise BadRow(f"the prompt field `{columns.prompt}` is missing or empty. Fill it in, or remove the row")
    prompt = as_prompt(text)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        raise BadRow("the prompt ends with the assistant's reply. Move that message to an `answer` field")
    answer = None if columns.answer is None else look_up(record, columns.answer)
    if columns.answer is not None and _is_blank(answer):
        raise BadRow(
            f"the answer field `{columns.answer}` is missing or empty. Fill it in, remove the row, "
            "or pass --no-answer if the reward can do without"
        )
    taken = [find_key(record, name) for name in (columns.prompt, columns.answer) if name is not None]
    reserved = ("prompt",) if columns.answer is None else ("prompt", "answer")
    others = {f"source_{key}" if key in reserved else key: value for key, value in record.items() if key not in taken}
    return Candidate(
        prompt if system is None else with_system(prompt, system),
        answer.strip() if isinstance(answer, str) else answer,
        others,
    )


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
