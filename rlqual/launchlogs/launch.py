"""What a log yields: launches, whose every value knows its line; their steps; and the framework of their keys."""

import marshal
import os
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import IO, Any, NamedTuple

_VALUES_IN_MEMORY = 200_000
_MERGE_WINDOW = 8  # asynchronous trainers print the parts of a step a few steps apart

_Numbers = tuple[float, ...] | bytes  # or their text, with a space between each two
_Row = tuple[int, int, tuple[str, ...], _Numbers]

SLIME_FAMILY = ("slime", "miles", "vime")

_VERL_KEYS = {"data.train_files", "trainer.total_epochs", "algorithm.adv_estimator", "trainer.default_local_dir"}
_NEMO_KEYS = {"grpo.num_prompts_per_step", "policy.model_name", "checkpointing.checkpoint_dir"}


class Step(NamedTuple):
    number: int
    line: int
    names: tuple[str, ...]
    numbers: _Numbers

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(map(float, self.numbers.split())) if isinstance(self.numbers, bytes) else self.numbers

    @property
    def metrics(self) -> dict[str, float]:
        return dict(zip(self.names, self.values, strict=True))


def columns(steps: Sequence[Step], indices: Sequence[int]) -> list[list[float]]:
    """Some of the values of steps that have the same names. The others are not parsed."""
    last = max(indices, default=0)
    rows = [numbers.split(b" ", last + 1) if isinstance(numbers, bytes) else numbers for _, _, _, numbers in steps]
    return [[float(row[index]) for row in rows] for index in indices]


class Spool:
    """The memory budget and the temporary file that the series of one log share."""

    def __init__(self) -> None:
        self.held = 0
        self.holders: list[Series] = []
        self._file: IO[bytes] | None = None

    def write(self, rows: list[_Row]) -> tuple[int, int]:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the series do
            weakref.finalize(self, self._file.close)
        return self._file.seek(0, os.SEEK_END), self._file.write(marshal.dumps(rows))

    def read(self, offset: int, size: int) -> list[_Row]:
        assert self._file is not None
        self._file.seek(offset)
        rows: list[_Row] = marshal.loads(self._file.read(size))
        return rows


class Series:
    """Steps in file order. Lines that add metrics to one step are joined; a step that is printed again is not."""

    def __init__(self, spool: Spool | None = None) -> None:
        self.added = 0
        self._spool = spool or Spool()
        self._batches: list[tuple[int, int]] = []
        self._rows: list[_Row] = []
        self._names: tuple[str, ...] = ()
        self._latest: tuple[str | None, int, object] = None, -1, None

    def is_echo(self, place: str | None, number: int, metrics: object) -> bool:
        """Miles prints each step from two places in its source. A restart prints it again from the same one."""
        first_place, *first = self._latest
        if place != first_place and number == first[0] and repr(metrics) == repr(first[1]):  # NaN equals itself so
            return True
        self._latest = place, number, metrics
        return False

    def add(self, number: int, line: int, names: tuple[str, ...], values: _Numbers) -> None:
        self.added += 1
        spool = self._spool
        if names is not self._names and names != self._names:  # otherwise rows share one tuple, in memory and on disk
            self._names = names
            spool.held += 2 * len(names)
        if not self._rows:
            spool.holders.append(self)
        self._rows.append((number, line, self._names, values))
        spool.held += len(names) + 4
        if spool.held > _VALUES_IN_MEMORY:
            for series in spool.holders:
                series._batches.append(spool.write(series._rows))
                series._rows = []
            spool.held, spool.holders = 0, []

    def __bool__(self) -> bool:
        return self.added > 0

    def __iter__(self) -> Iterator[Step]:
        recent: dict[int, Step] = {}
        for step in map(Step._make, self._printed()):
            if earlier := recent.get(step.number):
                if joined := _join(earlier, step):
                    recent[step.number] = joined
                    continue
                yield from recent.values()
                recent.clear()
            recent[step.number] = step
            if len(recent) > _MERGE_WINDOW:
                yield recent.pop(next(iter(recent)))
        yield from recent.values()

    def _printed(self) -> Iterator[_Row]:
        for batch in self._batches:
            yield from self._spool.read(*batch)
        yield from self._rows


def _join(earlier: Step, later: Step) -> Step | None:
    if earlier.names == later.names or len(earlier.names) > 10_000:
        return None
    old, new = earlier.metrics, later.metrics
    if new.keys() <= old.keys() or any(old[name] != new[name] for name in old.keys() & new.keys()):
        return None
    old.update(new)
    return Step(earlier.number, earlier.line, tuple(old), tuple(old.values()))


class Origin(StrEnum):
    PRINTED = "printed"  # the framework resolved it
    DECLARED = "declared"  # a command asked for it
    UNKNOWN = "unknown"  # a command or a file left it to a variable, or masked it; the value is that text


@dataclass(frozen=True, slots=True)
class Setting:
    value: Any
    line: int
    origin: Origin = Origin.PRINTED


@dataclass
class Config:
    """Settings under full dotted keys, and what was wrong with the block they came from."""

    settings: dict[str, Setting] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any, line: int, origin: Origin = Origin.PRINTED) -> None:
        if isinstance(value, dict) and value:
            for name, item in value.items():
                self.put(f"{key}.{name}", item, line, origin)
            return
        self.settings[key] = Setting(value, line, origin)

    def damaged(self, reason: str) -> None:
        if len(self.damage) < 5 and reason not in self.damage:
            self.damage.append(reason)


@dataclass(eq=False)
class Launch:
    framework: str
    first_line: int
    last_line: int
    source: str = "none"  # or "command", "trainer-state", "declaration", or one of those that `whole` names
    config: dict[str, Setting] = field(default_factory=dict)
    facts: dict[str, Setting] = field(default_factory=dict)
    steps: Series = field(default_factory=Series)
    rollouts: Series = field(default_factory=Series)  # metrics that count rollouts, where those are not steps
    initial_validation: dict[str, float] = field(default_factory=dict)
    pid: int | None = None
    started: str | None = None  # as printed, in an unknown time zone
    name: str | None = None  # the arm, where the file itself names one
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def whole(self) -> bool:
        """Whether a key that is missing here was missing from the run too."""
        return self.source in ("printed", "file", "wandb", "recipe") and not self.damage


@dataclass
class Log:
    path: str
    sha256: str
    size: int  # the bytes that the digest covers; a growing file has more by now
    launches: list[Launch]
    notes: list[str] = field(default_factory=list)
    lines_of: str | None = None  # for a folder, the file in it that line numbers count; 0 is no line
    secrets: set[str] = field(default_factory=set)  # that the text of a small file shows, in a config or not


def identify(keys: Collection[str]) -> str | None:
    sections = {key.partition(".")[0] for key in keys if "." in key}
    if "actor_rollout_ref" in sections:
        return "verl"
    if {"generator", "trainer"} <= sections:
        return "skyrl"
    if any(key in keys for key in _VERL_KEYS):
        return "verl"
    if any(key in keys for key in _NEMO_KEYS) or {"grpo", "policy"} <= sections:
        return "nemo-rl"
    if "rollout_batch_size" in keys or "n_samples_per_prompt" in keys:
        return slime_fork(keys)
    if "num_generations" in keys or "per_device_train_batch_size" in keys:
        return "trl"
    return None


def slime_fork(keys: Collection[str]) -> str:
    """The forks keep slime's table, and add flags that carry their own name or their engine's."""
    words = {word for key in keys for word in key.split("_")}
    if "miles" in words:
        return "miles"
    return "vime" if "vime" in words or ("vllm" in words and "sglang" not in words) else "slime"


def family(framework: str) -> str:
    """Frameworks of one family share their keys."""
    return "slime" if framework in SLIME_FAMILY else framework
