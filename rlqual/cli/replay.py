"""`rlqual replay`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli import common
from rlqual.cli.common import JsonFlag, Key, Reference
from rlqual.errors import InputError
from rlqual.text import printable


def replay(
    folder: Annotated[Path, typer.Argument(help="A run folder, with its checkpoints/.", metavar="DIR")],
    python: Annotated[
        str, typer.Option(help="A Python with the job's packages.", metavar="PATH", show_default="rlqual's own")
    ] = sys.executable,
    model: Annotated[Path | None, typer.Option(help="The model's folder, if it has moved.", metavar="DIR")] = None,
    reference: Reference = None,
    key: Key = None,
    signed_by: Annotated[
        list[Path] | None, typer.Option(help="The public key of its receipt, if that is another's.", metavar="FILE")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Finish a check whose replay did not fit where it ran, and sign it anew."""
    from rlqual.evidence.layout import RunFolder
    from rlqual.pipelines.late_replay import finish_replay
    from rlqual.reference.registry import load

    if shutil.which(python) is None:
        raise InputError(f"--python {python}: no such program.")
    if model is not None and not model.is_dir():
        raise InputError(f"--model {model}: no such folder.")
    if not RunFolder(folder).header.is_file():
        raise InputError(f"{folder}: not a run folder, as it has no run.json.")
    with common.interruptible("the replay ended"):
        formulas, signer = load(reference), common.announced_key(key)
        judgement = finish_replay(
            RunFolder(folder),
            python,
            model,
            formulas,
            signer,
            signed_by or [],
            lambda text: print(printable(text), file=sys.stderr),
        )
    common.conclude(judgement, folder, as_json)
