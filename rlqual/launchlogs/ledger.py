"""The launches found so far in one file, which of them each writer belongs to, and the records that fill them."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rlqual.errors import InputError
from rlqual.launchlogs.launch import Config, Launch, Origin, Series, Setting, Spool, family
from rlqual.launchlogs.literals import Lines
from rlqual.launchlogs.metrics import Metrics
from rlqual.launchlogs.stream import DRIVER, Writer

MOST_LAUNCHES = 2_000
_MOST_OPEN_BLOCKS = 64


@dataclass
class Command:
    launch: Launch
    traced: bool  # by the shell, rather than pasted by a person
    wrapper: bool  # it runs a shell script, so the real command may follow
    claimed: bool = False


@dataclass
class RayStart:
    line: int
    time: str | None
    claimed: bool = False


class Preludes:
    """What comes before a launch's own output: its command, and the start of Ray.

    They are looked up by line, because a config that is cut off is given up on only after later launches have begun.
    """

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.starts: list[RayStart] = []
        self.arrays: dict[str, Lines] = {}  # a script's, word by word

    def awaits(self, launch: Launch) -> bool:
        """Whether this is the latest command, and no output has been matched to it."""
        return any(command.launch is launch and not command.claimed for command in self.commands[-1:])

    def idle_command(self) -> Command | None:
        """The latest command, if nothing has started since."""
        if not self.commands or (command := self.commands[-1]).claimed:
            return None
        return None if self.starts and self.starts[-1].line > command.launch.first_line else command

    def claim_command(self, framework: str, line: int) -> Launch | None:
        index = bisect_right(self.commands, line, key=lambda command: command.launch.first_line)
        if not index or (command := self.commands[index - 1]).claimed:
            return None
        # A second start of Ray is a second launch, whose command the log does not show.
        starts = self._starts_until(line) - self._starts_until(command.launch.first_line)
        command.claimed = starts < 2 and family(command.launch.framework) == family(framework)
        return command.launch if command.claimed else None

    def claim_start(self, line: int) -> RayStart | None:
        index = self._starts_until(line)
        if not index or (start := self.starts[index - 1]).claimed:
            return None
        start.claimed = True
        return start

    def _starts_until(self, line: int) -> int:
        return bisect_right(self.starts, line, key=lambda start: start.line)


class Block(ABC):
    """A record of several lines from one writer. Making one opens it in the ledger."""

    patience: ClassVar[int] = 100_000  # lines of other text that may interrupt it
    is_prelude: ClassVar[bool] = False  # it is over once a launch begins
    sign: ClassVar[bytes] = b""  # each of its lines holds this or a cue, so the others need no reading

    def __init__(self, ledger: "Ledger", writer: Writer, line: int, opening: re.Match[str]) -> None:
        self.ledger, self.writer, self.opening = ledger, writer, opening
        self.lines: Lines = []
        self.done, self.size = False, 0
        self.start(line, opening.string)
        ledger.open(self)

    def start(self, line: int, text: str) -> None:
        """Takes the first line."""
        self.lines.append((line, text))

    def enter_step(self, framework: str, number: int, metrics: Metrics) -> None:
        if metrics[0]:
            launch = self.ledger.owner(framework, self.writer, self.lines[0][0])
            self.ledger.step(launch, number, self.lines[0][0], metrics)
            launch.last_line = max(launch.last_line, self.lines[-1][0])

    def is_stale(self, line: int) -> bool:
        return line - self.lines[-1][0] > self.patience

    @abstractmethod
    def take(self, line: int, text: str) -> bool:
        """Whether this text of its writer is part of it. Sets `done` at its end."""

    @abstractmethod
    def finish(self) -> None:
        """Enters what it holds in the ledger. Unless `done` is set, it was cut off."""


class Ledger:
    def __init__(self, path: str) -> None:
        self.launches: list[Launch] = []
        self.blocks: dict[Writer, Block] = {}
        self.notes: list[str] = []
        self.unfinished_line = 0  # the last line, if no newline ends it
        self.preludes = Preludes()
        self._path = path
        self.by_writer: dict[Writer, Launch] = {}
        self._early_facts: dict[Writer, dict[str, Setting]] = {}
        self._spool = Spool()

    def open(self, block: Block) -> None:
        self.close(block.writer)
        if block.done:
            block.finish()
            return
        self.blocks[block.writer] = block
        if len(self.blocks) > _MOST_OPEN_BLOCKS:
            self.close(min(self.blocks, key=lambda writer: self.blocks[writer].lines[-1][0]))

    def close(self, writer: Writer) -> None:
        if block := self.blocks.pop(writer, None):
            block.finish()

    def add(self, framework: str, line: int) -> Launch:
        if len(self.launches) == MOST_LAUNCHES:
            raise InputError(
                f"{self._path}: holds over {MOST_LAUNCHES:,} launches by line {line}. Cut out those to compare."
            )
        self.launches.append(Launch(framework, line, line, steps=Series(self._spool), rollouts=Series(self._spool)))
        return self.launches[-1]

    def configure(self, framework: str, writer: Writer, config: Config, lines: Lines) -> Launch:
        """Every config block starts a launch, even under a pid that had one."""
        launch = self._begin(framework, writer, lines[0][0])
        declared = {key: s for key, s in launch.config.items() if s.origin is Origin.DECLARED and config.damage}
        launch.framework, launch.source, launch.notes = framework, "printed", []
        launch.config, launch.damage = declared | config.settings, config.damage
        launch.last_line = lines[-1][0]
        return launch

    def of(self, writer: Writer) -> Launch | None:
        self.close(writer)  # it has moved on, so whatever it left open is cut off
        return self.by_writer.get(writer)

    def owner(self, framework: str, writer: Writer, line: int) -> Launch:
        """The launch of this writer; one without a config, if the writer has printed none."""
        launch = self.of(writer) if self.blocks else self.by_writer.get(writer)
        if launch is None or (launch.framework != framework and family(launch.framework) != family(framework)):
            launch = self._begin(framework, writer, line)
        return launch

    def step(self, launch: Launch, number: int, line: int, metrics: Metrics, rollout: bool = False) -> None:
        if metrics[0]:
            (launch.rollouts if rollout else launch.steps).add(number, line, *metrics)
            launch.last_line = max(launch.last_line, line)

    def fact(self, writer: Writer, name: str, value: int, line: int) -> None:
        if line == self.unfinished_line:
            return
        if launch := self.of(writer):
            earlier = launch.facts.setdefault(name, Setting(value, line))
            if earlier.value != value and len(launch.notes) < 5:
                launch.notes.append(f"{name} is {earlier.value} on line {earlier.line}, but {value} on line {line}")
            launch.last_line = max(launch.last_line, line)
        elif len(self._early_facts) < MOST_LAUNCHES:
            self._early_facts.setdefault(writer, {})[name] = Setting(value, line)

    def finish(self, last_line: int) -> list[Launch]:
        """Shares the file's lines out. Launches that ran side by side overlap."""
        for writer in list(self.blocks):
            self.close(writer)
        launches = sorted(self.launches, key=lambda launch: launch.first_line)
        for index, launch in enumerate(launches):
            following = launches[index + 1].first_line if index + 1 < len(launches) else last_line + 1
            launch.last_line = max(launch.last_line, following - 1)
            launch.first_line = launch.first_line if index else 1
        return launches

    def _begin(self, framework: str, writer: Writer, line: int) -> Launch:
        if (block := self.blocks.get(DRIVER)) and block.is_prelude:
            self.close(DRIVER)
        launch = self.preludes.claim_command(framework, line) or self.add(framework, line)
        if start := self.preludes.claim_start(line):
            launch.first_line, launch.started = min(launch.first_line, start.line), start.time
        launch.pid, launch.facts = writer.pid, self._early_facts.pop(writer, {})
        launch.first_line = min([launch.first_line, *(fact.line for fact in launch.facts.values())])
        self.by_writer[writer] = launch
        return launch


class Record(NamedTuple):
    # What makes a large log quick: only lines that may hold a cue are read. Every line that the pattern fits must hold
    # one. A cue is a piece of text, or a pattern for the line's sketch; see `sieve`.
    cues: tuple[str | re.Pattern[bytes], ...]
    pattern: re.Pattern[str]  # searched for in one writer's piece of such a line
    read: Callable[[Ledger, Writer, int, re.Match[str]], object]
    driver_only: bool = False  # a worker's text may be a model's


def fact(words: str, name: str) -> Record:
    """A count that the trainer works out from its data, and prints after `words`."""

    def read(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
        ledger.fact(writer, name, int(found[1]), line)

    return Record((words,), re.compile(rf"(?:^|(?<= - )){re.escape(words)}(\d{{1,18}})\b"), read)
