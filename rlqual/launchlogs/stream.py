"""A file as a stream of UTF-8 lines, hashed and unzipped; and their text without colour codes or stray bytes."""

import codecs
import hashlib
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from rlqual.errors import InputError

_BLOCK = 1 << 18  # small enough to stay in cache
LONGEST_LINE = 4 << 20

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\x00": "xz", b"BZh91AY": "bzip2", b"PK\x03\x04": "zip"}
# Colours and cursor moves, window titles and links, then an escape on its own.
_ESCAPE = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))?")
_CONTROL = bytes({*range(32), 127} - set(b"\t\n\r"))


class Stream:
    """Iterate once. Each piece ends with a line, except at the end of the file and inside an overlong line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.notes: list[str] = []
        self._digest = hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def __iter__(self) -> Iterator[bytes]:
        first, blocks = _peek(self._stored())
        for magic, name in _OTHER_FORMATS.items():
            if first.startswith(magic):
                raise InputError(f"{self.path}: is a {name} file. Give the log as plain text, or gzipped.")
        if first.startswith(_GZIP):
            first, blocks = _peek(self._unzipped(blocks))
        if encoding := _wide_encoding(first):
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

    def _stored(self) -> Iterator[bytes]:
        try:
            status = self.path.stat()
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                raise InputError(f"{self.path}: is not a file. Give a launch log or a run folder.")
            # Stop where the file ended when we began, or a fast writer would keep us reading.
            end = status.st_size if stat.S_ISREG(status.st_mode) else 1 << 62
            with self.path.open("rb") as file:
                while block := file.read(min(_BLOCK, end - self.size)):
                    self._digest.update(block)
                    self.size += len(block)
                    yield block
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror}). Check the path.") from None

    def _unzipped(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        member = zlib.decompressobj(wbits=31)
        for block in blocks:
            while block:
                if member.eof:
                    member = zlib.decompressobj(wbits=31)
                before = member.copy()
                try:
                    yield member.decompress(block, _BLOCK)
                except zlib.error:
                    yield from _salvage(before, block)
                    self.notes.append("the gzip stream is corrupt; it was read up to the fault")
                    for _ in blocks:  # the digest still covers the whole file
                        pass
                    return
                block = member.unused_data.lstrip(b"\0") if member.eof else member.unconsumed_tail
        if not member.eof:
            yield member.flush()
            self.notes.append("the gzip stream is cut off; it was read as far as it goes")


def _salvage(member: "zlib._Decompress", block: bytes) -> Iterator[bytes]:
    """What comes out before the fault, which a single call would throw away with it."""
    for start in range(0, len(block), 16):
        try:
            yield member.decompress(block[start : start + 16])
        except zlib.error:
            return


def _peek(blocks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    rest = iter(blocks)
    first = next(rest, b"")
    return first, chain([first], rest)


def _wide_encoding(start: bytes) -> str | None:
    """UTF-16, which PowerShell's redirection writes, with or without its mark."""
    sample = start[:400]
    for encoding, high_bytes, low_bytes in (
        ("utf-16-le", sample[1::2], sample[::2]),
        ("utf-16-be", sample[::2], sample[1::2]),
    ):
        if high_bytes.count(0) > len(high_bytes) / 2 and low_bytes.count(0) < len(low_bytes) / 4:
            return encoding
    return None


def clean(raw: bytes) -> str:
    if 0x1B in raw:
        raw = _ESCAPE.sub(b"", raw)
    return raw.translate(None, _CONTROL).decode(errors="ignore").replace("\ufeff", "")
