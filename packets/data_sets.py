"""A data set's folder or hub name, resolved as `datasets` resolves it."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.files import sha256_file
from rlqual.packets.sources import Source

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_DATA_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet"}


def find_sources(
    path: Path, split: str | None, subset: str | None, open_file: Callable[[Path], Source]
) -> tuple[list[Source], str]:
    """The sources, and the SHA-256 of their one file, or of their files' digests."""
    if path.is_file():
        if split or subset:
            raise InputError(f"{path}: a file has no splits. Leave out --split and --subset, or name its folder.")
        return [open_file(path)], sha256_file(path)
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
                return list(map(open_file, files)), _sha256(files)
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
