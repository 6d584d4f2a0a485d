"""How a kind of record is found in a log, and read."""

import re
from collections.abc import Callable
from typing import NamedTuple

from rlqual.launchlogs.ledger import Ledger
from rlqual.launchlogs.writers import Writer


class Record(NamedTuple):
    # What makes a large log quick: only lines that may hold a cue are read. Every line that the pattern fits must hold
    # one. A cue is a piece of text, or a pattern for the line's sketch; see `sieve`.
    cues: tuple[str | re.Pattern[bytes], ...]
    pattern: re.Pattern[str]  # searched for in one writer's piece of such a line
    read: Callable[[Ledger, Writer, int, re.Match[str]], None]
    driver_only: bool = False  # a worker's text may be a model's


def fact(words: str, name: str) -> Record:
    """A count that the trainer works out from its data, and prints after `words`."""

    def read(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
        ledger.fact(writer, name, int(found[1]), line)

    return Record((words,), re.compile(rf"(?:^|(?<= - )){re.escape(words)}(\d{{1,18}})\b"), read)
