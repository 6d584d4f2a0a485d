"""A data file of any supported format, a data set's folder or its hub name, as streams of records."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rlqual.errors import InputError
from rlqual.files import sha256_file
from rlqual.packets.json_source import read_json
from rlqual.packets.rows import HeaderScore, Records
from rlqual.packets.table_source import read_table
from rlqual.streams import decompressed, detect

_FORMATS = "Save the rows as JSON Lines, JSON, CSV, TSV or Parquet."

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_DATA_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet"}


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[], Records]
    unit: str  # what a position counts
    typed: bool  # false for a table, whose cells are all text
    encoding: str | None = None


def _open_file(path: Path, header_score: HeaderScore, encoding: str | None) -> Source:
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
    path: Path, encoding: str, read: Callable[[TextIO, Path, Any], Records], header_score: HeaderScore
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


def find_sources(
    path: Path, split: str | None, subset: str | None, header_score: HeaderScore, encoding: str | None
) -> tuple[list[Source], str]:
    """The sources, and the SHA-256 of their one file, or of their files' digests."""
    if path.is_file():
        if split or subset:
            raise InputError(f"{path}: a file has no splits. Leave out --split and --subset, or name its folder.")
        return [_open_file(path, header_score, encoding)], sha256_file(path)
    if not path.is_dir() and not _is_hub_name(path):
        problem = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{path}: {problem}. Name a data file, a data set's folder, or a hub's OWNER/NAME.")
    with _datasets(path) as datasets:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            rows = datasets.load_from_disk(str(path))
            rows = rows[_split(path, rows, split)] if isinstance(rows, dict) else rows
        else:
            builder = datasets.load_dataset_builder(str(path), subset)
            by_split = builder.config.data_files
            split = _split(path, by_split or builder.info.splits, split)
            if path.is_dir():  # our own readers, which name lines and keep `007`
                files = list(map(Path, by_split[split]))
                return [_open_file(file, header_score, encoding) for file in files], _sha256(files)
            rows = datasets.load_dataset(str(path), subset, split=split)
    source = Source(str(path), lambda: enumerate(rows.with_format(None), 1), "row", typed=True)
    return [source], _sha256(Path(file["filename"]) for file in rows.cache_files)


def _is_hub_name(path: Path) -> bool:
    """Not a mistyped path, which nobody else need see."""
    is_local = path.parent.exists() or not _DATA_SUFFIXES.isdisjoint(path.suffixes)
    return bool(_HUB_NAME.fullmatch(str(path))) and not is_local


@contextmanager
def _datasets(path: Path) -> Iterator[Any]:
    import datasets
    from huggingface_hub import constants, dataset_info

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False  # each asks another host
    try:
        if not path.is_dir() and not datasets.config.HF_HUB_OFFLINE:
            dataset_info(str(path), timeout=constants.HF_HUB_ETAG_TIMEOUT)  # `datasets` waits minutes for a silent hub
        yield datasets
    except InputError:
        raise
    except Exception as error:  # `datasets` raises those of its readers and its HTTP library too
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        if path.is_dir():
            raise InputError(f"{path}: not a readable data set ({reason}). Name one file, or a --subset.") from None
        raise InputError(
            f"{path}: no such file, and the hub did not give it ({reason}). Check the name, --subset and the network, "
            "or set HF_HUB_OFFLINE=1 to use a cached copy."
        ) from None


def _split(path: Path, splits: Iterable[str], wanted: str | None) -> str:
    names = list(map(str, splits))
    wanted = wanted or (names[0] if len(names) == 1 else "train")
    if wanted not in names:
        raise InputError(f"{path}: has no split `{wanted}`. Choose one of {', '.join(names)} with --split.")
    return wanted


def _sha256(files: Iterable[Path]) -> str:
    return hashlib.sha256("".join(f"{sha256_file(file)}\n" for file in files).encode()).hexdigest()
