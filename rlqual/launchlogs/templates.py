"""A short cut through long runs of verl's steps, whose lines are the same but for their numbers.

Now and then a line that was read in full becomes a template. Lines that fit one are matched as they are stored, and
their numbers stay text until they are needed, since most never are.
"""

import re
from typing import NamedTuple

from rlqual.launchlogs.ledger import Ledger
from rlqual.launchlogs.stream import clean
from rlqual.launchlogs.writers import DRIVER, PREFIX, Writer, writer_of

_LEARN_EVERY = 200  # compiling a template costs as much as reading a hundred lines in full
_MOST_TEMPLATES = 4
_LONGEST = 20_000

_NUMBER = r"-?+\d++\.?+\d*+(?:e[-+]\d++|)"
_STEP = re.compile(rb"([^\n]*?step:)\d{1,12}( - [^\r\n]*)(\r?\n)")
_PAIR = re.compile(
    rf"(?P<start>(?P<name>[\w/@.\-]+(?:\([\de\-]+\))?):(?P<call>np\.(?:float|int)\d\d\()?)"
    rf"(?:{_NUMBER}|(?P<word>nan|-?inf))(?P<end>(?(call)\)))",
    re.ASCII,
)


class _Template(NamedTuple):
    pattern: re.Pattern[bytes]
    writer: Writer
    names: tuple[str, ...]


class Templates:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: list[_Template] = []
        self._read_in_full = 0

    def read(self, raw: bytes, line: int) -> bool:
        """Enters the step, if the line fits a template."""
        for pattern, writer, names in self._known:
            if found := pattern.fullmatch(raw):
                launch = self._ledger.owner("verl", writer, line)
                step, _, values = b" ".join(found.groups()).partition(b" ")
                launch.steps.add(int(step), line, names, values)
                launch.last_line = max(launch.last_line, line)
                return True
        self._read_in_full += 1
        if self._read_in_full % _LEARN_EVERY == 0 and (template := _learn(raw)):
            self._known = [template, *self._known][:_MOST_TEMPLATES]
        return False


def _learn(raw: bytes) -> _Template | None:
    """Only from a plain line: at most one prefix, the step, and pairs with nothing else among them."""
    if len(raw) > _LONGEST or not (parts := _STEP.fullmatch(raw)):
        return None
    start = clean(parts[1]).removesuffix("step:")
    prefix = PREFIX.fullmatch(start)
    pairs = [_PAIR.fullmatch(pair) for pair in parts[2].decode("latin-1").split(" - ")[1:]]
    plain = {pair["name"]: pair for pair in pairs if pair}
    if (start and not prefix) or len(plain) < len(pairs) or "/" not in "".join(plain):
        return None
    middle = "".join(
        f" - {re.escape(pair['start'])}({pair['word'] or _NUMBER}){re.escape(pair['end'])}" for pair in plain.values()
    )
    pattern = re.escape(parts[1]) + rb"(\d{1,12})" + middle.encode() + parts[3]
    return _Template(re.compile(pattern), writer_of(prefix) if prefix else DRIVER, tuple(plain))
