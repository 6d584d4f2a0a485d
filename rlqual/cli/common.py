"""The flags, output and exit statuses that the commands share."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from rlqual.errors import InputError
from rlqual.files import strict_json
from rlqual.pipelines.interrupts import Interrupts
from rlqual.receipts import SigningKey, signing_key
from rlqual.redaction import redact
from rlqual.text import printable

if TYPE_CHECKING:
    from rlqual.evidence.records import Waivers
    from rlqual.gates.result import Judgement

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. By default, a new one under runs/.", metavar="DIR")]
Reference = Annotated[Path | None, typer.Option(help="Your own losses and estimators, in Python.", metavar="FILE")]
Key = Annotated[Path | None, typer.Option(help="The private key that signs the receipt.", metavar="FILE")]
AllowUnmeasured = Annotated[
    list[str] | None, typer.Option(help="Qualify even if this gate cannot be measured. Repeatable.", metavar="GATE")
]
Accept = Annotated[
    list[str] | None, typer.Option(help="Qualify even if this gate fails, and say why.", metavar="GATE=REASON")
]

EXIT_REJECTED = 1
EXIT_BAD_INPUT = 2
EXIT_INCONCLUSIVE = 3
_EXIT_STATUS = {"qualified": 0, "rejected": EXIT_REJECTED, "inconclusive": EXIT_INCONCLUSIVE}


def read_waivers(allow_unmeasured: list[str] | None, accept: list[str] | None, quick: bool = False) -> "Waivers":
    from rlqual.evidence.records import Waivers
    from rlqual.recipe.schema import gate_problems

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


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(strict_json(document), indent=2, allow_nan=False))


def announced_key(file: Path | None) -> SigningKey:
    """Says where it is, if it had to be made."""
    key = signing_key(file)
    if key.created:
        print(printable(f"Made a signing key: {key.path}. Verify with {key.public_path}."), file=sys.stderr)
    return key


def conclude(judgement: "Judgement", folder: Path, as_json: bool) -> NoReturn:
    """Prints a judgement, and exits with its verdict's status."""
    if as_json:
        print_json({"verdict": judgement.verdict.value, "run_dir": str(folder), **judgement.to_json()})
    else:
        from rich.console import Console

        from rlqual.report.terminal import print_judgement

        print_judgement(judgement, folder, Console())
    raise typer.Exit(_EXIT_STATUS[judgement.verdict.value])


@contextmanager
def interruptible(before: str) -> Iterator[Interrupts]:
    """For a signal that comes while there is no run to sign."""
    try:
        with Interrupts() as interrupts:
            yield interrupts
    except KeyboardInterrupt:
        print(f"rlqual: interrupted before {before}.", file=sys.stderr)
        raise typer.Exit(EXIT_INCONCLUSIVE) from None
