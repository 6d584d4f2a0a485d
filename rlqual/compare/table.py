"""The table of differences. Everything that a comparison concludes is computed from it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from rlqual.compare.meanings import MEANINGS, meanings
from rlqual.compare.runs import Run, canonical
from rlqual.launchlogs import Origin, Setting

# Names of runs and places for their output. A path that is read from, such as a checkpoint to resume, is no label.
_LABEL = re.compile(
    r"(?:.*\.)?(?:(?:run|exp|experiment|project|job)_name|run_id|hub_model_id|hub_token|tags|save_path|ckpt_path"
    r"|(?:output|logging|log|save|checkpoint|export|tensorboard|default_local|default_hdfs)_dir|(?:log|export)_path"
    r"|(?:rollout|validation)_data_dir|tb_(?:project|experiment)_name|wandb_(?:project|group|team|dir|key|run_id|exp_name)"
    r"|(?:wandb|swanlab|mlflow)\.(?:name|project|group|entity|id))|save|save_hf|dump_details|project|global_step"
)


class Group(StrEnum):
    INTENDED = "intended"
    LABEL = "label"
    CONFOUNDING = "confounding"
    UNKNOWN = "unknown"  # no two known values differ, but some log does not show the key


class Kind(StrEnum):
    SETTING = "setting"
    MEANING = "meaning"  # a setting under a name common to the frameworks
    FACT = "fact"  # a count that the trainer worked out, which tells of its data


class State(StrEnum):
    PRINTED = "printed"
    DECLARED = "declared"
    ABSENT = "absent"  # from a whole config
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Cell:
    state: State
    value: Any = None
    lines: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()  # that a meaning was worked out from

    @property
    def known(self) -> bool:
        return self.state is not State.UNKNOWN

    @property
    def identity(self) -> object:
        return self.state is State.ABSENT, canonical(self.value)


_ABSENT, _UNKNOWN = Cell(State.ABSENT), Cell(State.UNKNOWN)


@dataclass
class Row:
    key: str
    kind: Kind
    cells: dict[Run, Cell]
    group: Group = Group.UNKNOWN

    @cached_property
    def conflicting(self) -> bool:
        return len({cell.identity for cell in self.cells.values() if cell.known}) > 1


def build_table(runs: Sequence[Run], intended: Sequence[str], labels: Sequence[str]) -> list[Row]:
    """A row for each key whose values are not all known and equal."""
    if len(runs) < 2:
        return []
    table = []
    for row in _all_rows(runs):
        if not row.conflicting and (row.kind is Kind.FACT or all(cell.known for cell in row.cells.values())):
            continue
        aliases = [cell.keys[0] for cell in row.cells.values() if len(cell.keys) == 1]
        if any(matches(name, pattern) for name in (row.key, *aliases) for pattern in intended):
            row.group = Group.INTENDED
        elif _LABEL.fullmatch(row.key) or any(matches(row.key, pattern) for pattern in labels):
            row.group = Group.LABEL
        elif row.conflicting:
            row.group = Group.CONFOUNDING
        table.append(row)
    return table


def matches(key: str, pattern: str) -> bool:
    """A whole dotted key, a whole section, or a pattern with `*`."""
    return key == pattern or key.startswith(f"{pattern}.") or ("*" in pattern and fnmatchcase(key, pattern))


def _all_rows(runs: Sequence[Run]) -> Iterator[Row]:
    families = defaultdict(list)
    for run in runs:
        families[run.family].append(run)
    unrecognised = families.pop("unknown", [])
    named = {run: Cell(State.PRINTED, run.launch.framework) for members in families.values() for run in members}
    yield Row("framework", Kind.MEANING, named)
    if len(families) > 1:
        yield from _meaning_rows(runs)
    # Keys are compared as they are only within a framework: elsewhere one name may mean two things.
    for members in families.values():
        if len(members := members + unrecognised) > 1:
            yield from _rows(members, Kind.SETTING, [run.launch.config for run in members])
            yield from _rows(members, Kind.FACT, [run.launch.facts for run in members])


def _rows(runs: list[Run], kind: Kind, settings: list[dict[str, Setting]]) -> Iterator[Row]:
    for key in sorted(set().union(*settings)):
        cells = {}
        for run, shown in zip(runs, settings, strict=True):
            if setting := shown.get(key):
                cells[run] = Cell(State(setting.origin.value), setting.value, (setting.line,))
            else:
                cells[run] = _ABSENT if kind is Kind.SETTING and run.launch.whole else _UNKNOWN
        yield Row(key, kind, cells)


def _meaning_rows(runs: Sequence[Run]) -> Iterator[Row]:
    shown = {run: meanings(run.family, run.launch.config) for run in runs}
    for name in MEANINGS:
        cells = dict.fromkeys(runs, _UNKNOWN)
        for run in runs:
            if meant := shown[run].get(name):
                sources = meant.settings.values()
                state = State.DECLARED if any(s.origin is Origin.DECLARED for s in sources) else State.PRINTED
                cells[run] = Cell(state, meant.value, tuple(s.line for s in sources), tuple(meant.settings))
        yield Row(name, Kind.MEANING, cells)
