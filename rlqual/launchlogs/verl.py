"""verl's steps, on the console and from its file logger."""

import json
import re

from rlqual.launchlogs import metrics
from rlqual.launchlogs.ledger import Block, Ledger
from rlqual.launchlogs.literals import Unreadable, read_value
from rlqual.launchlogs.records import Record, fact
from rlqual.launchlogs.writers import Writer

_THREE_DECIMALS = re.compile(r":-?\d+\.\d{3}$")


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


def _validation(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    block = _Validation(ledger, writer, [(line, found.string)])
    block.done = not found.string.startswith("(")
    ledger.open(block)


STEP = Record(("step:1 - ",), re.compile(r"step:(?<![\w/]step:)(\d{1,12}) - "), _step)
RECORDS = [
    STEP,
    Record(('{"step":',), re.compile(r'^\{"step": ?(\d{1,12}), ?"data":'), _json_step),
    Record(("Initial validation metrics: ",), re.compile(r"""^\(?["']Initial validation metrics: """), _validation),
    fact("Size of train dataloader: ", "train_dataloader_length"),
    fact("Total training steps: ", "total_training_steps"),
]
