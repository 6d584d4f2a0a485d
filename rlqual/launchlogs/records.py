"""How a kind of record is found in a log, and read."""

import re
from collections.abc import Callable
from typing import NamedTuple

from rlqual.launchlogs.ledger import Ledger
from rlqual.launchlogs.writers import Writer

# One pass finds every kind of record that is a printed dict.
DICT_CUE = re.compile(r"""\{(?:'(?:loss|train_runtime|actor_rollout_ref)': |'\w+': \{'|"step":|(?<=\d: \{)')""")


class Record(NamedTuple):
    # What makes a large log quick: only lines that hold a cue are looked at. A pattern must start with fixed text.
    cue: str | re.Pattern[str]
    pattern: re.Pattern[str]  # searched for in one writer's piece of such a line
    read: Callable[[Ledger, Writer, int, re.Match[str]], None]


def fact(words: str, name: str) -> Record:
    """A count that the trainer works out from its data, and prints after `words`."""

    def read(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
        ledger.fact(writer, name, int(found[1]), line)

    return Record(words, re.compile(rf"(?:^|(?<= - )){re.escape(words)}(\d{{1,18}})\b"), read)
