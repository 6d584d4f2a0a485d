"""From stored bytes to text: xopen decompresses, and chardet names the encoding."""

import io
from typing import Any, BinaryIO, NamedTuple

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Excel's. A short file cannot show which of several code pages it uses, so no other is a candidate.
WESTERN = (*UNICODE, "cp1252")
_SAMPLE_BYTES = 1 << 13  # chardet weighs the start of a sample only


class Detected(NamedTuple):
    encoding: str
    binary: str | None  # the media type, if this is no text


def detect(file: BinaryIO, among: tuple[str, ...] = WESTERN) -> Detected:
    """Reads on to the first bytes that can tell, as plain ASCII fits several encodings."""
    while (sample := file.read(_SAMPLE_BYTES)).isascii() and b"\0" not in sample:
        if not sample:
            return Detected("utf-8", None)
    import chardet

    sample += file.read(3)  # the rest of a character
    found = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=among, no_match_encoding="utf-8", compat_names=False
    )
    return Detected(found["encoding"] or "utf-8", None if found["encoding"] else found["mime_type"])


def decode(content: bytes, errors: str = "strict") -> str:
    return content.decode(detect(io.BytesIO(content)).encoding, errors)


class Damaged(OSError):
    """A compressed stream that cannot be read to its end."""


def decompressed(file: BinaryIO) -> io.BufferedReader:
    """What a gzip, bzip2, xz or zstd file holds; any other file as it is."""
    return io.BufferedReader(_Decompressed(file))


class _Decompressed(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        from xopen import xopen

        self._file: Any = xopen(file, "rb", threads=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._file.readinto1(memoryview(buffer)[: io.DEFAULT_BUFFER_SIZE]))  # a fault loses its read
        except Exception as error:  # each codec has errors of its own
            if getattr(error, "errno", None):
                raise
            state = "cut off" if isinstance(error, EOFError) else "corrupt"
            raise Damaged(0, f"the compressed stream is {state}") from error
