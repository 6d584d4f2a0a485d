"""`rlqual audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from rlqual.cli.output import EXIT_INCONCLUSIVE, EXIT_REJECTED, JsonFlag, print_json

if TYPE_CHECKING:
    from rlqual.gates.result import Judgement

_EXIT_STATUS = {"qualified": 0, "rejected": EXIT_REJECTED, "inconclusive": EXIT_INCONCLUSIVE}


def audit(
    folder: Annotated[Path, typer.Argument(help="A run folder.", metavar="DIR")], as_json: JsonFlag = False
) -> None:
    """Evaluate the gates again from saved evidence. Nothing in DIR changes."""
    from rlqual.evidence.layout import RunFolder
    from rlqual.pipelines.auditing import audit_saved

    conclude(audit_saved(RunFolder(folder)), folder, as_json)


def conclude(judgement: "Judgement", folder: Path, as_json: bool) -> NoReturn:
    """Prints a judgement, and exits with its verdict's status."""
    if as_json:
        print_json({"verdict": judgement.verdict.value, "run_dir": str(folder), **judgement.to_json()})
    else:
        from rich.console import Console

        from rlqual.report.terminal import print_judgement

        print_judgement(judgement, folder, Console())
    raise typer.Exit(_EXIT_STATUS[judgement.verdict.value])
