"""A judgement as Markdown, for a CI job's summary and for Dagster."""

import re
from collections.abc import Sequence

from rlqual.gates.result import Judgement
from rlqual.report.outline import Cell, Entry, Outline, outline
from rlqual.report.phrases import line

# Renderers make links and mentions even of escaped text, but never inside a code span.
_VERBATIM = re.compile(r"(`[^`|\s](?:[^`|]*[^`|\s])?`|[^\s`|]*(?:://|www\.|@)[^\s`|]*)", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )")
_ENTITIES = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;"})


def summary(name: str, judgement: Judgement) -> str:
    report = outline(judgement)
    blocks = [
        f"## {escape(line(name, 200))}: {report.verdict}",
        escape(report.headline),
        *_section("Warnings", report.warnings),
        *_section("Likely cause", report.failures[:1]),
        *_section("Other failures, which may follow from it", report.failures[1:]),
        *_section("Accepted failures", report.accepted),
        *_section("Broke off", report.broke_off),
        *_section("Next step", report.next_steps),
        _table(report),
        *_section("Not measured", report.not_measured),
        *_section("Compared in part", report.compared_in_part),
        *_section("Not exercised by this run", report.not_exercised),
        *_section("Notes", report.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape(text: str) -> str:
    """One line of text that renders as itself. A plain `code span` stays one."""
    parts = _VERBATIM.split(line(text, len(text) * 10 + 3))
    spans = [(f"`{part.strip('`')}`" if index % 2 else _escape_prose(part)) for index, part in enumerate(parts)]
    for index in range(2, len(spans) - 1, 2):
        spans[index] = spans[index] or " "  # two code spans that touch would be read as one
    return "".join(spans)


def _escape_prose(text: str) -> str:
    return _MARKUP.sub(lambda found: "\\" + found.group(), text).translate(_ENTITIES)


def _table(report: Outline) -> str:
    rows = [
        ["gate", *map(escape, report.arms)],
        ["---"] * (len(report.arms) + 1),
        *([escape(gate), *map(_cell, cells)] for gate, cells in report.rows.items()),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if report.rows else ""


def _cell(cell: Cell) -> str:
    status = "**FAIL**" if cell.status == "fail" else cell.status
    return f"{status}, {escape(cell.figure)}" if cell.figure else status


def _entry(entry: Entry | str) -> str:
    if isinstance(entry, str):
        return escape(entry)
    advice = f"\n\n  **Try:** {escape(entry.advice)}" if entry.advice else ""
    return f"**{escape(entry.subject)}**: {escape(entry.text)}{advice}"


def _section(title: str, items: Sequence[Entry | str]) -> list[str]:
    return [f"### {title}", "\n".join(f"- {_entry(item)}" for item in items)] if items else []
