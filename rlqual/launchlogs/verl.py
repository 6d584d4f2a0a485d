"""verl's steps, on the console and from its file logger."""

import json
import re

from rlqual.launchlogs import metrics
from rlqual.launchlogs.ledger import Block, Ledger, Record, fact
from rlqual.launchlogs.literals import Unreadable, read_value
from rlqual.launchlogs.stream import DRIVER, PREFIX, Writer, clean, writer_of

_THREE_DECIMALS = re.compile(r":-?\d+\.\d{3}$")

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

_Template = tuple[re.Pattern[bytes], Writer, tuple[str, ...]]  # for a line, with its writer and its metrics' names


def _step(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    text = found.string[found.end() :].rstrip()
    if line == ledger.unfinished_line and not _ends_whole(text):
        text = text.rpartition(" - ")[0]
        ledger.notes.append(f"line {line} has no end, so its last value, which may be cut short, is left out")
    numbers = metrics.from_pairs(text)
    if "/" in "".join(numbers[0]):  # verl's names have sections; a model's "step:1 - x:2" has none
        ledger.step(ledger.owner("verl", writer, line), int(found[1]), line, numbers)


def _ends_whole(text: str) -> bool:
    pairs = text.split(" - ")
    return text.endswith(")") or (len(pairs) > 1 and all(map(_THREE_DECIMALS.search, pairs)))


def _json_step(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    try:
        data = json.loads(found.string)["data"]
    except (ValueError, RecursionError):
        if len(ledger.notes) < 5:
            ledger.notes.append(f"line {line} is cut off or garbled, and is left out")
        return
    if isinstance(data, dict):
        ledger.step(ledger.owner("verl", writer, line), int(found[1]), line, metrics.from_mapping(data))


class _Validation(Block):
    """The validation before training. It is a wrapped string, and not every version prints it as a step too."""

    patience = 200

    def start(self, line: int, text: str) -> None:
        self.lines.append((line, text))
        self.done = not text.startswith("(")

    def take(self, line: int, text: str) -> bool:
        if taken := text.startswith((" '", ' "')):
            self.lines.append((line, text))
            self.done = text.rstrip().endswith(("')", '")'))
        return taken

    def finish(self) -> None:
        try:
            message, _ = read_value("\n".join(text for _, text in self.lines), 0)
        except Unreadable:
            return
        if launch := self.ledger.of(self.writer):
            launch.initial_validation = dict(zip(*metrics.from_dict(str(message)), strict=True))


STEP = Record(("step:1 - ",), re.compile(r"step:(?<![\w/]step:)(\d{1,12}) - "), _step)
RECORDS = [
    STEP,
    Record(('{"step":',), re.compile(r'^\{"step": ?(\d{1,12}), ?"data":'), _json_step),
    Record(("Initial validation metrics: ",), re.compile(r"""^\(?["']Initial validation metrics: """), _Validation),
    fact("Size of train dataloader: ", "train_dataloader_length"),
    fact("Total training steps: ", "total_training_steps"),
]


class Templates:
    """A short cut through long runs of steps, whose lines are the same but for their numbers.

    Now and then a line that was read in full becomes a template. Lines that fit one are matched as they are stored,
    and their numbers stay text until they are needed, since most never are.
    """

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
    return re.compile(pattern), writer_of(prefix) if prefix else DRIVER, tuple(plain)
