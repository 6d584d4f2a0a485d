"""The table of commands."""

from typing import Annotated

import typer

from rlqual import __version__
from rlqual.cli.audit import audit
from rlqual.cli.comparisons import compare, graddiff
from rlqual.cli.faults import faults
from rlqual.cli.freeze import freeze
from rlqual.cli.qualify import check, run
from rlqual.cli.receipts import keygen, verify, verify_comparison
from rlqual.cli.replay import replay
from rlqual.cli.ui import ui

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run)
app.command(context_settings={"allow_interspersed_args": False})(check)
app.command()(replay)
app.command()(audit)
app.command()(verify)
app.command()(keygen)
app.command()(freeze)
app.command()(graddiff)
app.command()(compare)
app.command()(verify_comparison)
app.command()(faults)
app.command()(ui)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rlqual {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """The preflight check for online RL on language models.

    Exit status: 0 qualified or done, 1 rejected, 2 bad input, 3 inconclusive.
    """
