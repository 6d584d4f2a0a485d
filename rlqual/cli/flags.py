"""The flags that several commands share."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.errors import InputError
from rlqual.redaction import redact

if TYPE_CHECKING:
    from rlqual.evidence.records import Waivers

Out = Annotated[Path | None, typer.Option(help="The run folder. By default, a new one under runs/.", metavar="DIR")]
Reference = Annotated[Path | None, typer.Option(help="Your own losses and estimators, in Python.", metavar="FILE")]
Key = Annotated[Path | None, typer.Option(help="The private key that signs the receipt.", metavar="FILE")]
AllowUnmeasured = Annotated[
    list[str] | None, typer.Option(help="Qualify even if this gate cannot be measured. Repeatable.", metavar="GATE")
]
Accept = Annotated[
    list[str] | None, typer.Option(help="Qualify even if this gate fails, and say why.", metavar="GATE=REASON")
]


def read_waivers(allow_unmeasured: list[str] | None, accept: list[str] | None, quick: bool = False) -> "Waivers":
    from rlqual.evidence.records import Waivers
    from rlqual.recipe.waivers import gate_problems

    allowed = list(dict.fromkeys(gate.strip().lower() for gate in allow_unmeasured or []))
    pairs = (text.partition("=") for text in accept or [])
    reasons = {gate.strip().lower(): redact(reason.strip()) for gate, _, reason in pairs}
    refuse_first(gate_problems([], allowed, reasons))
    return Waivers(allowed, reasons, quick)


def refuse_first(problems: Iterator[tuple[str, str]]) -> None:
    """Each problem names its key as a file would."""
    if problem := next(problems, None):
        key, text = problem
        form = " Its form is --accept 'GATE=why'." if key == "accept" else ""
        raise InputError(f"--{key.replace('_', '-')} {text}{form}")
