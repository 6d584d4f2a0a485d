"""Opening a data file of any supported format, as a stream of records."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rlqual.decoding import decompressed, detect
from rlqual.errors import InputError
from rlqual.packets.json_source import read_json
from rlqual.packets.table_source import read_table

Records = Iterator[tuple[int, Any]]

_FORMATS = "Save the rows as JSON Lines, JSON, CSV, TSV or Parquet."


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[], Records]
    """Each record with its position, counted from 1."""
    unit: str
    """What a position counts."""
    typed: bool
    """False for a table, whose cells are all text."""
    encoding: str | None = None


def open_source(path: Path, header_score: Callable[[list[str]], int], encoding: str | None) -> Source:
    """`header_score` says how much some names look like the field names that are wanted; 0 is not at all."""
    with _content(path) as content:
        detected = detect(content)
    if detected.binary == "application/vnd.apache.parquet":
        return Source(str(path), lambda: _read_parquet(path), "row", typed=True)
    encoding = encoding or detected.encoding
    try:
        with _content(path) as content:
            start = content.read(4096).decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    except (LookupError, UnicodeError):
        raise InputError(f"--encoding {encoding}: unknown. Name one such as utf-8, cp1251 or gb18030.") from None
    if detected.binary not in (None, "application/octet-stream"):
        raise InputError(f"{path}: this is no text, but {detected.binary}. {_FORMATS}")
    if "\0" in start:
        raise InputError(f"{path}: binary data, or a damaged file. {_FORMATS}")
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer. Fetch its data with `git lfs pull`.")
    typed = _is_json({suffix.lower() for suffix in path.suffixes[-2:]}, start)
    read = read_json if typed else read_table
    return Source(str(path), lambda: _read_text(path, encoding, read, header_score), "line", typed, encoding)


@contextmanager
def _content(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield decompressed(file)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def _is_json(suffixes: set[str], start: str) -> bool:
    if suffixes & {".csv", ".tsv"}:
        return start.startswith('{"')
    return bool(suffixes & {".json", ".jsonl", ".ndjson"}) or start.startswith(("{", "[")) or '\n{"' in start


def _read_text(
    path: Path, encoding: str, read: Callable[[TextIO, Path, Any], Records], header_score: Callable[[list[str]], int]
) -> Records:
    try:
        with _content(path) as content:
            yield from read(io.TextIOWrapper(content, encoding), path, header_score)
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: not valid {encoding.removesuffix('-sig').upper()}"
            ". Save the file as UTF-8, or name its encoding with --encoding."
        ) from None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with _content(path) as content, suppress(UnicodeError):  # as from UTF-16 without the mark that it was said to have
        file = io.TextIOWrapper(content, encoding, "replace")
        while chunk := file.read(1 << 20):
            before, undecodable, _ = chunk.partition("\ufffd")
            line += before.count("\n")
            if undecodable:
                break
    return line


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({str(error)[:200]}). Export it again.") from None
