"""`rlqual ui`."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.common import announced_key
from rlqual.text import printable


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.", metavar="N")] = 3000,
    recipes: Annotated[
        Path | None,
        typer.Option(help="The folder of recipes and checks. By default recipes/, or else this one.", metavar="DIR"),
    ] = None,
    runs: Annotated[
        Path | None, typer.Option(help="Where run folders and Dagster's state go. By default runs/.", metavar="DIR")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="The private key that signs the receipts.", metavar="FILE")] = None,
    automate: Annotated[
        bool, typer.Option("--automate", help="Start with the nightly schedule and the change sensor switched on.")
    ] = False,
    cron: Annotated[
        str | None, typer.Option(help="When the schedule runs. By default '0 2 * * *'.", metavar="FIELDS")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="The schedule's. By default UTC.", metavar="ZONE")] = None,
    keep_checkpoints: Annotated[
        int | None,
        typer.Option(min=0, help="The newest runs of a partition that keep checkpoints. By default 2.", metavar="N"),
    ] = None,
) -> None:
    """Serve the Dagster UI, with its schedule and sensors, on loopback.

    The address that it prints holds a token, which is random unless RLQUAL_UI_TOKEN is set.
    If RLQUAL_WEBHOOK_URL is set, each rejected or broken run is posted there.
    """
    from rlqual.pipelines.standing.server import serve
    from rlqual.pipelines.standing.settings import Settings

    settings = Settings.from_environment(
        recipes=recipes,
        runs=runs,
        key=key,
        automate=automate or None,
        cron=cron,
        timezone=timezone,
        keep_checkpoints=keep_checkpoints,
    )
    sys.stdin = io.StringIO()  # runs have no terminal, so a key that needs a typed passphrase is refused now
    announced_key(key)
    serve(settings, port, _say)


def _say(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop the runs from being signed
        print(printable(text), file=sys.stderr, flush=True)
