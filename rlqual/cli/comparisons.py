"""`rlqual compare` and `rlqual graddiff`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.common import EXIT_INCONCLUSIVE, EXIT_REJECTED, JsonFlag, print_json
from rlqual.errors import InputError


def compare(
    logs: Annotated[list[Path], typer.Argument(help="Launch logs, saved configs or run folders.", metavar="LOG...")],
    intended: Annotated[
        list[str] | None,
        typer.Option(help="A key that is meant to differ: dotted, a section, or with *. Repeatable.", metavar="KEY"),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="One more key that only names a run or its output.", metavar="KEY")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(help="One more step metric to show.", metavar="NAME")] = None,
    window: Annotated[int, typer.Option(help="Steps in the first and the last window.", metavar="N")] = 10,
    fail_on_confound: Annotated[
        bool, typer.Option("--fail-on-confound", help="Exit 1 if something confounds, 3 if the logs cannot tell.")
    ] = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    as_json: JsonFlag = False,
    out: Annotated[Path | None, typer.Option(help="Save and sign the comparison here.", metavar="DIR")] = None,
    key: Annotated[Path | None, typer.Option(help="The private key to sign with.", metavar="FILE")] = None,
) -> None:
    """Show what differs between runs, from their launch logs."""
    from rlqual.compare.as_json import write_json
    from rlqual.compare.as_text import markdown, terminal
    from rlqual.compare.comparison import Options
    from rlqual.compare.conclusion import Verdict
    from rlqual.pipelines import comparison as stage

    if as_json and as_markdown:
        raise InputError("--json and --markdown both take standard output. Choose one; --out DIR saves both.")
    result = stage.compare(logs, Options(intended or (), label or (), metric or (), window), out, key)
    if as_json:
        write_json(result, sys.stdout)
    else:
        sys.stdout.write(markdown(result) if as_markdown else terminal(result))
    if fail_on_confound and result.conclusion.verdict is not Verdict.CONTROLLED:
        raise typer.Exit(EXIT_REJECTED if result.conclusion.verdict is Verdict.CONFOUNDED else EXIT_INCONCLUSIVE)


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
