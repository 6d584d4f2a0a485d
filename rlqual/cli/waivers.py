"""The flags by which a user goes without a gate."""

from typing import TYPE_CHECKING, Annotated

import typer

from rlqual.errors import InputError
from rlqual.redaction import redact

if TYPE_CHECKING:
    from rlqual.evidence.records import Waivers

AllowUnmeasured = Annotated[
    list[str] | None, typer.Option(help="Qualify even if this gate cannot be measured. Repeatable.", metavar="GATE")
]
Accept = Annotated[
    list[str] | None, typer.Option(help="Qualify even if this gate fails, and say why.", metavar="GATE=REASON")
]


def read_waivers(allow_unmeasured: list[str] | None, accept: list[str] | None, quick: bool = False) -> "Waivers":
    from rlqual.evidence.records import Waivers
    from rlqual.pipelines.check_rules import check_gate

    allowed = [gate.strip().lower() for gate in allow_unmeasured or []]
    for gate in allowed:
        check_gate(gate, "--allow-unmeasured")
    reasons = {}
    for text in accept or []:
        gate, _, reason = (part.strip() for part in text.partition("="))
        check_gate(gate.lower(), "--accept")
        if not reason:
            raise InputError(f"--accept {gate}: give the reason too, for the receipt: --accept '{gate}=why'.")
        reasons[gate.lower()] = redact(reason)
    return Waivers(list(dict.fromkeys(allowed)), reasons, quick)
