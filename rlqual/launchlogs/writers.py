"""Who wrote which part of a line. Ray forwards many processes into one file, sometimes into one line."""

import re
from typing import NamedTuple


class Writer(NamedTuple):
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
