"""`rlqual faults`."""

import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.cli.common import EXIT_REJECTED, JsonFlag, interruptible, print_json
from rlqual.errors import InputError

if TYPE_CHECKING:
    from rlqual.faults.catalogue import Entry
    from rlqual.faults.trials import Trial


def faults(
    only: Annotated[
        list[str] | None, typer.Option(help="Run this entry, and print its causes. May be repeated.", metavar="ID")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the runs in this new folder.", metavar="DIR")] = None,
    model: Annotated[str, typer.Option(help="A hub name or a folder.", metavar="NAME")] = "tiny",
    causes: Annotated[bool, typer.Option("--causes", help="Print the cause of every failure.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Describe the entries. Train nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Break training in known ways, and show which gates catch each.

    Exit status 0 means that every fault was caught as its entry asks, and that every healthy run qualified.
    """
    from rich.console import Console

    from rlqual.faults.catalogue import select
    from rlqual.faults.trials import listing, results

    entries = select(only or [])
    skipped = [entry.id for entry in entries if entry.lacks_trl and not list_only]
    why_skipped = f"TRL is not installed (pip install 'trl>=1.20,<2'), so these cannot run: {', '.join(skipped)}."
    if len(skipped) == len(entries):
        raise InputError(why_skipped)
    trials = [] if list_only else _try([entry for entry in entries if entry.id not in skipped], out, model)
    if as_json and list_only:
        _print_lists([(entry, entry.to_json()) for entry in entries], skipped)
    elif as_json:
        _print_lists([(trial.entry, trial.to_json(kept=out is not None)) for trial in trials], skipped)
    else:
        console = Console(soft_wrap=True)
        for line in listing(entries) if list_only else results(trials, every_cause=causes or bool(only)):
            console.print(line)
    if skipped:
        typer.echo(f"Skipped {len(skipped)}. {why_skipped}", err=True)
    if not all(trial.as_expected for trial in trials):
        raise typer.Exit(EXIT_REJECTED)


def _try(entries: "list[Entry]", out: Path | None, model: str) -> "list[Trial]":
    from rlqual.cli.progress import ProgressDisplay
    from rlqual.faults.bench import Bench
    from rlqual.pipelines.folders import check_free
    from rlqual.workers import ForkLauncher

    check_free(out)
    with interruptible("the catalogue was through"), redirect_stdout(sys.stderr), ExitStack() as stack:
        folder = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlqual-faults-")))
        display = stack.enter_context(ProgressDisplay())
        trials: list[Trial] = []

        def progress(text: str) -> None:
            display.update(f"{len(trials) + 1}/{len(entries)} {text}")

        bench = Bench(folder, stack.enter_context(ForkLauncher()), model, progress)
        for entry in entries:
            trials.append(bench.trial(entry))
    return trials


def _print_lists(described: "list[tuple[Entry, dict[str, object]]]", skipped: list[str]) -> None:
    faulty = [document for entry, document in described if entry.is_fault]
    healthy = [document for entry, document in described if not entry.is_fault]
    print_json({"faults": faulty, "healthy": healthy, "skipped": skipped})
