"""A file as a stream of lines, hashed and unzipped; their text without colour codes; and who wrote which part."""

import codecs
import hashlib
import io
import re
import stat
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rlqual.errors import InputError
from rlqual.streams import UNICODE, Damaged, decompressed, detect

_BLOCK = 1 << 18  # small enough to stay in cache
LONGEST_LINE = 4 << 20

# Colours and cursor moves, window titles and links, then an escape on its own.
_ESCAPE = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))?")
_CONTROL = bytes({*range(32), 127} - set(b"\t\n\r"))


class Stream:
    """Iterate once. Each piece ends with a line, except at the end of the file and inside an overlong line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.notes: list[str] = []
        self.sha256 = ""

    def __iter__(self) -> Iterator[bytes]:
        blocks = self._blocks()
        first = next(blocks, b"")
        blocks = chain([first], blocks)
        encoding, binary = detect(io.BytesIO(first), UNICODE)  # in a log, a byte that is not UTF-8 is a stray one
        if binary not in (None, "application/octet-stream"):
            raise InputError(f"{self.path}: is no text, but {binary}. Give the log as plain text, or gzipped.")
        if not encoding.startswith("utf-8"):
            blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "ignore"))
        rest, has_lines = b"", False
        for block in blocks:
            rest += block
            end = rest.rfind(b"\n", len(rest) - len(block)) + 1
            if not end and len(rest) > LONGEST_LINE:
                end = rest.rfind(b"\r") + 1 or len(rest)
            if end:
                yield rest[:end]
                rest, has_lines = rest[end:], True
        if clean(rest):
            yield rest if has_lines else rest.replace(b"\r", b"\n")  # CR ends lines only if LF never does

    def _blocks(self) -> Iterator[bytes]:
        try:
            status = self.path.stat()
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                raise InputError(f"{self.path}: is not a file. Give a launch log or a run folder.")
            with self.path.open("rb") as file:
                # Stop where the file ended when we began, or a fast writer would keep us reading.
                hashed = _Hashed(file, status.st_size if stat.S_ISREG(status.st_mode) else 1 << 62)
                stored = io.BufferedReader(hashed, _BLOCK)
                content, block = decompressed(stored), bytearray()
                try:
                    while more := content.read1():
                        block += more
                        if len(block) >= _BLOCK:
                            yield bytes(block)
                            block.clear()
                except Damaged as damage:
                    self.notes.append(f"{damage.strerror}; it was read up to the fault")
                yield bytes(block)
                while stored.read(_BLOCK):  # the digest covers the whole file
                    pass
                self.size, self.sha256 = hashed.size, hashed.digest.hexdigest()
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror}). Check the path.") from None


class _Hashed(io.RawIOBase):
    def __init__(self, file: BinaryIO, end: int) -> None:
        self._file, self._end = file, end
        self.size, self.digest = 0, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(min(len(buffer), self._end - self.size))
        buffer[: len(block)] = block
        self.size += len(block)
        self.digest.update(block)
        return len(block)


def clean(raw: bytes) -> str:
    if 0x1B in raw:
        raw = _ESCAPE.sub(b"", raw)
    return raw.translate(None, _CONTROL).decode(errors="ignore").replace("\ufeff", "")


class Writer(NamedTuple):
    """Ray forwards many processes into one file, sometimes into one line."""

    ip: str | None
    pid: int | None


DRIVER = Writer(None, None)
_RAY_ITSELF = Writer("ray", None)

PREFIX = re.compile(
    r"\((?:(?:[^()\r\n]{0,200} )?pid=(\d{1,10})(?:, ip=([^(),\s]{1,64}))?"
    r"|(?:raylet|autoscaler|gcs_server)(?:[ ,][^()\r\n]{0,80})?)\) ?"
)
_MAYBE_PREFIX = re.compile(r"\((?:[^()]*?pid=|raylet|autoscaler|gcs_server)")
_REPEATED = re.compile(r" \[repeated \d+x across cluster\].*")
_BAR = re.compile(r"\A[^|'{]{0,200}?\d%\|[^|]{0,400}\|(?: *[\w.?]{1,20}/[\w.?]{1,20}(?: \[[^\]]{0,400}\])?)?")
# What Kubernetes, torchrun and `srun --label` put before a line.
_COLLECTOR = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d) |\[rank\d+\]: ?| ?\d{1,4}: ")


def split_by_writer(line: str) -> list[tuple[Writer, str]]:
    """The line's pieces, with their indentation but without prefixes, repeat counts or progress bars."""
    if stamp := _COLLECTOR.match(line):
        line = line[stamp.end() :]
    line = line.rstrip("\r")
    first = PREFIX.match(line)
    if first and not _MAYBE_PREFIX.search(line, first.end()):
        return _pieces(writer_of(first), line[first.end() :])
    found: list[tuple[Writer, str]] = []
    writer, start = DRIVER, 0
    for prefix in PREFIX.finditer(line):
        if prefix.start():  # a blank line counts too: it may be part of a string
            found += _pieces(writer, line[start : prefix.start()])
        writer, start = writer_of(prefix), prefix.end()
    return found + _pieces(writer, line[start:])


def writer_of(prefix: re.Match[str]) -> Writer:
    return Writer(prefix[2], int(prefix[1])) if prefix[1] else _RAY_ITSELF


def _pieces(writer: Writer, text: str) -> list[tuple[Writer, str]]:
    if "]" in text:
        text = _REPEATED.sub("", text)
    if "\r" not in text and "%" not in text:
        return [(writer, text)]
    redraws = (_BAR.sub("", piece) for piece in text.split("\r"))
    return [(writer, piece) for piece in redraws if piece.strip()]
