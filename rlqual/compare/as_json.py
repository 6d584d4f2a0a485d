"""A comparison as JSON. It is written piece by piece, since the steps of a long log need not fit in memory."""

import json
import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any, TextIO

from rlqual.compare.comparison import LIMIT, Comparison
from rlqual.compare.conclusion import Pair, pair
from rlqual.compare.curves import Summary, Window
from rlqual.compare.meanings import meanings
from rlqual.compare.runs import Run
from rlqual.compare.table import Group, Kind, Row
from rlqual.files import strict_json
from rlqual.launchlogs import Origin, Series

FORMAT, VERSION = "rlqual.comparison", 1
_ALL_PAIRS_UP_TO = 20


def write_json(comparison: Comparison, out: TextIO) -> None:
    out.writelines(_encode(_document(comparison), "\n"))
    out.write("\n")


def outline(comparison: Comparison) -> dict[str, Any]:
    """The inputs and the findings, without the values."""
    table, conclusion = comparison.table, comparison.conclusion
    return {
        "format": FORMAT,
        "version": VERSION,
        "verdict": conclusion.verdict.value,
        "conclusion": [*conclusion.sentences, LIMIT],
        "logs": [
            {
                "log": run.file,
                "path": run.log.path,
                "sha256": run.log.sha256,
                "bytes": run.log.size,
                "launch_lines": [[launch.first_line, launch.last_line] for launch in run.log.launches],
                "notes": run.log.notes,
            }
            for run in comparison.first_of_each_log
        ],
        "differences": sorted({row.key for row in table if row.kind is not Kind.FACT}),
        "fact_differences": sorted({row.key for row in table if row.kind is Kind.FACT}),
        **{f"{group}_keys": sorted({row.key for row in table if row.group is group}) for group in Group},
        "differ_only_as_intended": [run.id for run in conclusion.matched],
        "confounded_against_those": [run.id for run in conclusion.confounded],
        "undecided": [run.id for run in conclusion.undecided],
        "same_launch": [[run.same_as.id, run.id] for run in comparison.runs if run.same_as],
        "logs_with_several_launches": [run.file for run in comparison.first_of_each_log if len(run.log.launches) > 1],
    }


def _document(comparison: Comparison) -> dict[str, Any]:
    runs = comparison.runs
    pairs = combinations(runs, 2) if len(runs) <= _ALL_PAIRS_UP_TO else ((runs[0], run) for run in runs[1:])
    return outline(comparison) | {
        "table": map(_row, comparison.table),
        "pairs": (_pair(pair(comparison.table, a, b)) for a, b in pairs),
        "launches": (_launch(run, comparison.summaries[run]) for run in runs),
    }


def _row(row: Row) -> dict[str, Any]:
    cells = {
        run.id: {"state": cell.state.value, "value": cell.value, "lines": cell.lines, "keys": cell.keys or [row.key]}
        for run, cell in row.cells.items()
    }
    return {"key": row.key, "kind": row.kind.value, "group": row.group.value, "cells": cells}


def _pair(each: Pair) -> dict[str, Any]:
    lists = ("differences", "fact_differences", "intended", "confounding", "unknown")
    return {"a": each.a.id, "b": each.b.id, "verdict": each.verdict.value, **{n: getattr(each, n) for n in lists}}


def _launch(run: Run, summary: Summary) -> dict[str, Any]:
    launch = run.launch
    settings = launch.config.items()
    return {
        "id": run.id,
        "log": run.file,
        "sha256": run.log.sha256,
        "framework": launch.framework,
        "pid": launch.pid,
        "started": launch.started,
        "lines": [launch.first_line, launch.last_line],
        "config_source": launch.source,
        "damaged": bool(launch.damage),
        "damage": launch.damage,
        "notes": launch.notes,
        "config": {key: s.value for key, s in settings if s.origin is not Origin.UNKNOWN},
        "declared": [key for key, s in settings if s.origin is Origin.DECLARED],
        "unknown": {key: s.value for key, s in settings if s.origin is Origin.UNKNOWN},
        "facts": {name: fact.value for name, fact in launch.facts.items()},
        "cited_lines": {key: s.line for key, s in (*settings, *launch.facts.items()) if s.line},
        "meanings": {name: meant.value for name, meant in meanings(run.family, launch.config).items()},
        "warnings": [warning._asdict() for warning in summary.warnings],
        "windows": {
            label: {"metric": curve.metric, "first": _window(curve.windows[0]), "last": _window(curve.windows[1])}
            for label, curve in summary.curves.items()
        },
        "initial_validation": launch.initial_validation,
        "step_lines": (step.line for step in launch.steps),
        "steps": _steps(launch.steps, "step"),
        "rollouts": _steps(launch.rollouts, "rollout"),
    }


def _window(window: Window) -> dict[str, Any]:
    first, last, count, mean = window
    return {"mean": mean, "count": count, "steps": [first.step, last.step], "lines": [first.line, last.line]}


class _Encoded(str):
    """JSON already."""


def _steps(series: Series, counter: str) -> Iterator[_Encoded]:
    for step in series:
        metrics = step.metrics
        if not math.isfinite(sum(metrics.values())):
            metrics = strict_json(metrics)
        yield _Encoded(json.dumps({counter: step.number, "metrics": metrics}))


def _encode(value: Any, newline: str) -> Iterator[str]:
    if isinstance(value, _Encoded):
        yield value
    elif isinstance(value, dict) and value:
        separator = "{"
        for key, item in value.items():
            yield f"{separator}{newline}  {json.dumps(key)}: "
            yield from _encode(item, newline + "  ")
            separator = ","
        yield newline + "}"
    elif isinstance(value, list | tuple | Iterator):
        yield "["
        comma = space = end = ""
        for item in value:
            end = "" if isinstance(item, int | float) else newline  # numbers share a line
            yield f"{comma}{end}  " if end else comma + space
            yield from _encode(item, newline + "  ")
            comma, space = ",", " "
        yield end + "]"
    else:
        yield json.dumps(strict_json(value))
