"""`rlqual graddiff`."""

from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.output import EXIT_INCONCLUSIVE, JsonFlag, print_json


def graddiff(
    folders: Annotated[list[Path], typer.Argument(help="One run folder with several arms, or more.", metavar="DIR...")],
    arms: Annotated[
        tuple[str, str] | None,
        typer.Option(help="The two sides, by arm or folder name; * takes in several seeds.", metavar="A B"),
    ] = None,
    window: Annotated[
        int | None, typer.Option(help="Updates in the early and the late window.", metavar="N", min=1)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the first stage at which two arms, or two runs, part."""
    from rlqual.graddiff.comparison import compare_runs
    from rlqual.graddiff.terminal import as_text

    comparison = compare_runs(folders, arms, window)
    if as_json:
        print_json(comparison.to_json())
    else:
        print(as_text(comparison))
    if not comparison.conclusive:
        raise typer.Exit(EXIT_INCONCLUSIVE)
