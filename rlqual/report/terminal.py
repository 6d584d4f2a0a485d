"""A judgement on the terminal, or in a pipe."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rlqual.gates.result import Judgement
from rlqual.report.outline import Cell, Entry, Outline, outline
from rlqual.report.phrases import line

_COLOURS = {
    "pass": "green",
    "fail": "bold red",
    "unmeasured": "yellow",
    "blocked": "dim",
    "qualified": "bold green",
    "rejected": "bold red",
    "inconclusive": "bold yellow",
}
_WIDEST_PROSE = 100
_GAP = "  "


def print_judgement(judgement: Judgement, run_dir: Path, console: Console) -> None:
    """The table of gates and its small print, and last, where the eye lands, the verdict and its cause."""
    report = outline(judgement)
    width = max(40, min(console.width, _WIDEST_PROSE))
    blocks = [
        *_tables(report, console.width),
        _sentences("Not measured", report.not_measured, width),
        _sentences("Compared in part", report.compared_in_part, width, "dim"),
        _sentences("Not exercised by this run", report.not_exercised, width, "dim"),
        _sentences("Notes", report.notes, width),
        _failures("Accepted failures", report.accepted, width),
        _verdict(report, width),
        _sentences("Warnings", report.warnings, width, "yellow"),
        _failures("Likely cause", report.failures[:1], width),
        _failures("Other failures, which may follow from it", report.failures[1:], width),
        _sentences("Broke off", report.broke_off, width),
        _sentences("Next step", report.next_steps, width),
        _where(run_dir),
    ]
    for block in filter(None, blocks):
        console.print()
        for text in block:
            text.rstrip()
            encodable = text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
            console.print(text if encodable == text.plain else Text(encodable), soft_wrap=True)


def _tables(report: Outline, width: int) -> Iterator[list[Text]]:
    """One table; arms that do not fit beside the others continue it below."""
    names = [Text("gate", "bold"), *map(Text, report.rows)]
    band = [names]
    for index, arm in enumerate(report.arms):
        column = [Text(arm, "bold"), *(_cell(cells[index]) for cells in report.rows.values())]
        if len(band) > 1 and sum(_width(other) + len(_GAP) for other in band) + _width(column) > width:
            yield _side_by_side(band)
            band = [names]
        band.append(column)
    if len(band) > 1:
        yield _side_by_side(band)


def _cell(cell: Cell) -> Text:
    status = cell.status.upper() if cell.status == "fail" else cell.status
    return Text.assemble((status, _COLOURS.get(cell.status, "")), (f"  {cell.figure}" if cell.figure else "", "dim"))


def _width(column: list[Text]) -> int:
    return max(text.cell_len for text in column)


def _side_by_side(columns: list[list[Text]]) -> list[Text]:
    padded = [[text + " " * (_width(column) - text.cell_len) for text in column] for column in columns]
    header, *rows = (Text(_GAP).join(cells) for cells in zip(*padded, strict=True))
    return [header, Text(_GAP.join("-" * _width(column) for column in columns), "dim"), *rows]


def _verdict(report: Outline, width: int) -> list[Text]:
    word = report.verdict.upper()
    lines = _wrapped(f"{word}. {report.headline}", width, "", "")
    lines[0].stylize(_COLOURS[report.verdict], 0, len(word) + 1)
    return lines


def _failures(title: str, failures: list[Entry], width: int) -> list[Text]:
    lines = []
    for failure in failures:
        lines += [Text(f"  {failure.subject}", "red"), *_wrapped(failure.text, width, "    ", "    ")]
        if failure.advice:
            advice = _wrapped(f"Try: {failure.advice}", width, "    ", "    ")
            advice[0].stylize("bold", 0, len("    Try:"))
            lines += advice
    return _titled(title, lines)


def _sentences(title: str, items: Sequence[Entry | str], width: int, style: str = "") -> list[Text]:
    sentences = [item if isinstance(item, str) else f"{item.subject}: {item.text}" for item in items]
    return _titled(title, [text for sentence in sentences for text in _wrapped(sentence, width, "  ", "    ", style)])


def _titled(title: str, lines: list[Text]) -> list[Text]:
    return [Text(title, "bold"), *lines] if lines else []


def _wrapped(text: str, width: int, first: str, later: str, style: str = "") -> list[Text]:
    """Paths and names stay whole, so that they can be copied and searched for."""
    lines = textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )
    return [Text(one, style) for one in lines]


def _where(run_dir: Path) -> list[Text]:
    page = run_dir / "report.html"
    places = {"Run": run_dir, "Report": page} if page.is_file() else {"Run": run_dir}
    return [Text.assemble((f"{label:<8}", "dim"), line(path)) for label, path in places.items()]
