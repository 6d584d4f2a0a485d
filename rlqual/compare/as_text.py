"""A comparison for people to read, on a terminal or as Markdown. Whatever a log holds stays text in both."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rlqual.compare.comparison import LIMIT, Comparison
from rlqual.compare.conclusion import listed
from rlqual.compare.curves import Window
from rlqual.compare.runs import Run
from rlqual.compare.table import Cell, Group, Kind, Row, State
from rlqual.text import printable

_WIDEST_COLUMN = 64  # a longer cell pushes its own row out, and no other
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+\-]")

_HEADINGS = {
    Group.INTENDED: "Intended differences",
    Group.LABEL: "Labels",
    Group.CONFOUNDING: "Confounding differences",
    Group.UNKNOWN: "Unknown: some log does not show these",
}
_SOURCES = {
    "command": "declared by its command only",
    "trainer-state": "partial (trainer state)",
    "declaration": "partial (declared to the recorder)",
    "none": "no config",
    "wandb": "saved by W&B",
    "file": "saved file",
}
_UNITS = {"train_dataloader_length": "batches", "steps_per_epoch": "steps", "total_training_steps": "steps"}
_LONGEST_VALUE = 300
_MOST_UNKNOWN = 12


@dataclass
class Section:
    heading: str
    columns: tuple[str, ...] = ()
    rows: list[tuple[str, ...]] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)


def terminal(comparison: Comparison) -> str:
    return "\n\n".join("\n".join(_terminal_lines(section)) for section in sections(comparison)) + "\n"


def markdown(comparison: Comparison) -> str:
    parts = ["# Comparison of launches"]
    for section in sections(comparison):
        parts.append(f"## {section.heading}")
        if section.rows:
            rows = [section.columns, ["---"] * len(section.columns), *(map(_escaped, row) for row in section.rows)]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        if section.sentences:
            parts.append("\n".join(f"- {_escaped(sentence)}" for sentence in section.sentences))
    return "\n\n".join(parts) + "\n"


def _terminal_lines(section: Section) -> list[str]:
    rows = [[_one_line(cell) for cell in row] for row in [section.columns, *section.rows] if section.rows]
    widths = [max(len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    body = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [section.heading, *(f"  {line}" for line in [*body, *map(_one_line, section.sentences)])]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _one_line(text)).replace("\\<", "&lt;")


def sections(comparison: Comparison) -> Iterator[Section]:
    yield _launches(comparison)
    logs = ((run.file, f"{run.log.size:,}", run.log.sha256) for run in comparison.first_of_each_log)
    yield Section("Logs", ("log", "bytes", "SHA-256"), list(logs))
    for group, heading in _HEADINGS.items():
        if rows := [row for row in comparison.table if row.group is group]:
            shown = rows[:_MOST_UNKNOWN] if group is Group.UNKNOWN else rows
            section = Section(heading, ("key", "value", "where"), [line for row in shown for line in _lines(row)])
            if len(shown) < len(rows):
                section.sentences.append(f"And {len(rows) - len(shown)} more keys, which --json lists.")
            yield section
    if len(comparison.runs) == 1 and (run := comparison.runs[0]).launch.config:
        cells = {key: Cell(State(s.origin.value), s.value, (s.line,)) for key, s in run.launch.config.items()}
        lines = [line for key, cell in cells.items() for line in _lines(Row(key, Kind.SETTING, {run: cell}))]
        yield Section("Settings", ("key", "value", "where"), sorted(lines))
    if (curves := _curves(comparison)).rows:
        yield curves
    summaries = comparison.summaries.items()
    if warnings := [f"{run.id}: {w.message} ({run.cite(w.line)})." for run, s in summaries for w in s.warnings]:
        yield Section("Warnings", sentences=warnings)
    yield Section(f"Conclusion: {comparison.conclusion.verdict}", sentences=[*comparison.conclusion.sentences, LIMIT])


def _launches(comparison: Comparison) -> Section:
    section = Section("Launches", ("launch", "framework", "pid", "lines", "steps", "config"))
    for run in comparison.runs:
        launch, progress = run.launch, comparison.summaries[run].progress
        steps = f"{progress.first.number}-{progress.last.number}" if progress.first and progress.last else "none"
        config = _SOURCES.get(launch.source, launch.source)
        if launch.config:
            config += f", {len(launch.config)} keys"
        if launch.damage:
            config += ", damaged"
        lines = f"{launch.first_line}-{launch.last_line}" if launch.last_line else ""
        section.rows.append((run.id, launch.framework, str(launch.pid or ""), lines, steps, config))
        if launch is run.log.launches[0]:
            section.sentences += [f"{run.file}: {note}." for note in run.log.notes]
            if len(run.log.launches) > 1 and not launch.name:
                section.sentences.append(f"{run.file} holds more than one launch: {len(run.log.launches)}.")
        section.sentences += [f"{run.id}: {note}." for note in (*launch.damage, *launch.notes)]
    return section


def _lines(row: Row) -> Iterator[tuple[str, str, str]]:
    """One for each value, with everywhere that it stands."""
    places: dict[object, tuple[str, list[str]]] = {}
    for run, cell in row.cells.items():
        identity = (cell.known, cell.identity)
        places.setdefault(identity, (_value(row, cell), []))[1].append(_where(run, cell))
    values = [value for value, _ in places.values()]
    for index, (value, where) in enumerate(places.values()):
        if value in values[:index]:  # they differ in what is hidden
            value = f"{value} (another)"
        yield "" if index else row.key, value, ", ".join(where) if len(where) <= 12 else listed(where, 12)


def _value(row: Row, cell: Cell) -> str:
    if cell.state is State.ABSENT:
        return "(absent)"
    if cell.state is State.UNKNOWN:
        return f"(unknown: {cell.value})" if cell.lines else "(not shown)"
    text = json.dumps(cell.value, ensure_ascii=False)  # quoted, so that "false" is not false
    if len(text) > _LONGEST_VALUE:  # the digest keeps long values that differ late from looking equal
        text = f"{text[:60]}... ({len(text):,} characters, {hashlib.sha256(ascii(text).encode()).hexdigest()[:8]})"
    return f"{text} {_UNITS[row.key]}" if row.kind is Kind.FACT and row.key in _UNITS else text


def _where(run: Run, cell: Cell) -> str:
    lines = [line for line in dict.fromkeys(cell.lines) if line]
    if not lines:
        return run.id
    cited = "+".join([run.cite(lines[0]), *map(str, lines[1:])])
    remarks = [f"#{run.id.rpartition('#')[2]}"] if len(run.log.launches) > 1 else []
    if cell.state is State.DECLARED:
        remarks.append("declared")
    remarks += cell.keys
    return f"{cited} ({', '.join(remarks)})" if remarks else cited


def _curves(comparison: Comparison) -> Section:
    section = Section("Step metrics: window means", ("metric", "launch", "first", "last", "steps", "lines"))
    summaries = comparison.summaries
    for label in dict.fromkeys(label for summary in summaries.values() for label in summary.curves):
        previous = None
        for run, curve in ((run, s.curves[label]) for run, s in summaries.items() if label in s.curves):
            first, last = curve.windows
            steps = f"{_span(first, 'step')}, {_span(last, 'step')}"
            lines = f"{_span(first, 'line')}, {_span(last, 'line')}" if first.first.line else ""
            name = curve.metric if curve.metric != previous else ""
            section.rows.append((name, run.id, f"{first.mean:.4g}", f"{last.mean:.4g}", steps, lines))
            previous = curve.metric
    return section


def _span(window: Window, what: str) -> str:
    start, end = getattr(window.first, what), getattr(window.last, what)
    return str(start) if start == end else f"{start}-{end}"
