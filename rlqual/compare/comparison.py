"""From paths to a finished comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rlqual.compare.conclusion import Conclusion, conclude, excuse_derived_facts, listed
from rlqual.compare.curves import Summary, restart_warnings, summarise
from rlqual.compare.meanings import MEANINGS, meanings
from rlqual.compare.runs import Run, read_runs
from rlqual.compare.table import Row, build_table, matches
from rlqual.errors import InputError
from rlqual.text import suggest

LIMIT = "Equal configs do not show equal code, data or weights, and they explain no metric."


@dataclass(frozen=True)
class Options:
    intended: Sequence[str] = ()
    labels: Sequence[str] = ()
    metrics: Sequence[str] = ()  # to show besides the usual curves
    window: int = 10


@dataclass
class Comparison:
    runs: list[Run]
    table: list[Row]
    conclusion: Conclusion
    summaries: dict[Run, Summary]

    @property
    def first_of_each_log(self) -> list[Run]:
        return [run for run in self.runs if run.launch is run.log.launches[0]]


def compare_logs(paths: Sequence[Path], options: Options) -> Comparison:
    if not paths:
        raise InputError("there is nothing to compare. Name at least one log.")
    if not 1 <= options.window <= 100_000:
        raise InputError(f"--window {options.window}: a window is 1 to 100,000 steps.")
    runs = read_runs(paths)
    intended = [key for pattern in options.intended for key in _resolve("--intended", pattern, runs)]
    labels = [key for pattern in options.labels for key in _resolve("--label", pattern, runs)]
    table = build_table(runs, intended, labels)
    excuse_derived_facts(table)
    summaries = {run: summarise(run.launch, options.window, options.metrics) for run in runs}
    for metric in options.metrics:
        if not any(metric in summary.curves for summary in summaries.values()):
            known = {name for run in runs for step in run.launch.steps for name in step.names}
            raise InputError(f"--metric {metric}: no step holds it.{suggest(metric, known)}")
    for earlier, later in pairwise(run for run in runs if summaries[run].progress.count):
        restarted = earlier.log is later.log and earlier.family == later.family != "rlqual"
        if restarted and earlier.launch.last_line < later.launch.first_line:
            summaries[later].warnings += restart_warnings(earlier.id, summaries[earlier], summaries[later])
    return Comparison(runs, table, conclude(runs, table, options.intended), summaries)


def _resolve(flag: str, pattern: str, runs: Sequence[Run]) -> list[str]:
    """The pattern, and for a common meaning the keys that carry it. A name that fits nothing is a mistake."""
    keys = {key for run in runs for key in (*run.launch.config, *run.launch.facts)}
    if pattern in MEANINGS:
        shown = (meanings(run.family, run.launch.config).get(pattern) for run in runs)
        # A batch per update is a product, of which only the first factor is its own.
        own = 1 if pattern in ("samples_per_update", "prompts_per_step") else None
        return [pattern, *{key for meant in shown if meant for key in list(meant.settings)[:own]}]
    if pattern == "framework" or any(matches(key, pattern) for key in keys):
        return [pattern]
    if longer := sorted(key for key in keys if key.endswith(f".{pattern}")):
        raise InputError(f"{flag} {pattern}: give the full dotted key. These end so: {listed(longer)}.")
    if not any(run.launch.whole for run in runs):
        return [pattern]  # the logs may just not show it
    raise InputError(
        f"{flag} {pattern}: no launch has this key.{suggest(pattern, keys) or ' See --json for the keys.'}"
    )
