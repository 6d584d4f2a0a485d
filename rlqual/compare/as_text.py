"""A comparison laid out for a terminal, or as Markdown. Whatever a log holds stays text in both."""

import re

from rlqual.compare.comparison import Comparison
from rlqual.compare.sections import Section, sections
from rlqual.text import printable

_WIDEST_COLUMN = 64  # a longer cell pushes its own row out, and no other
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+\-]")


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
