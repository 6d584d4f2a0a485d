"""Opening a data file of any supported format, as a stream of records."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rlqual.errors import InputError
from rlqual.packets.json_source import read_json
from rlqual.packets.table_source import read_table

Records = Iterator[tuple[int, Any]]

_FORMATS = "Save the rows as JSON Lines, JSON, CSV, TSV or Parquet."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"version https://git-lfs": "a Git LFS pointer, whose data has not been fetched",
}


@dataclass(frozen=True)
class Source:
    records: Records
    """Each with its position, counted from 1."""
    unit: str
    """What a position counts."""
    typed: bool
    """False for a table, whose cells are all text."""


def open_source(path: Path, header_score: Callable[[list[str]], int]) -> Source:
    """`header_score` says how much some names look like the field names that are wanted; 0 is not at all."""
    if not path.is_file():
        problem = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{path}: {problem}. Name one JSON Lines, JSON, CSV, TSV or Parquet file.")
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"PAR1"):
        return Source(_read_parquet(path), "row", typed=True)
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{path}: this is {name}. {_FORMATS}")
    encoding = _encoding(head)
    text = head.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    if "\0" in text:
        raise InputError(f"{path}: binary data, or a damaged file. {_FORMATS}")
    if _is_json(path.suffix.lower(), text):
        return Source(_read_text(path, encoding, lambda file: read_json(file, path, header_score)), "line", typed=True)
    return Source(_read_text(path, encoding, lambda file: read_table(file, path, header_score)), "line", typed=False)


def _is_json(suffix: str, start: str) -> bool:
    if suffix in (".csv", ".tsv"):
        return start.startswith('{"')
    return suffix in (".json", ".jsonl", ".ndjson") or start.startswith(("{", "[")) or '\n{"' in start


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 8:  # UTF-16 without a mark: every other byte of Latin text is zero
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _read_text(path: Path, encoding: str, read: Callable[[TextIO], Records]) -> Records:
    try:
        with path.open(encoding=encoding) as file:
            yield from read(file)
    except UnicodeDecodeError:
        raise InputError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: not valid {encoding.removesuffix('-sig').upper()}"
            ", and other encodings cannot be told apart. Save the file as UTF-8."
        ) from None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as file:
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
