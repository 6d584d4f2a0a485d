"""How a kind of record is found in a log, and read."""

import re
from collections.abc import Callable
from typing import NamedTuple

from rlqual.launchlogs.ledger import Ledger
from rlqual.launchlogs.writers import Writer


class Record(NamedTuple):
    # Searching for fixed text is what makes a large log quick: only lines that hold `needle` are looked at.
    needle: str
    pattern: re.Pattern[str]  # searched for in one writer's piece of such a line
    read: Callable[[Ledger, Writer, int, re.Match[str]], None]
    sieve: re.Pattern[str] | None = None  # for a needle that noise holds too: a closer look, at the raw text


def fact(words: str, name: str, ending: str = "") -> Record:
    """A count that the trainer works out from its data, and prints after `words`."""

    def read(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
        ledger.fact(writer, name, int(found[1]), line)

    return Record(words, re.compile(rf"(?:^|(?<= - )){re.escape(words)}{ending}(\d{{1,18}})\b"), read)
