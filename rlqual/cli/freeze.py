"""`rlqual freeze`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.output import JsonFlag, print_json
from rlqual.text import printable

_FOUND = "Found by its name if left out. A dot reaches into a nested field."


def freeze(
    file: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV, TSV or Parquet.", metavar="FILE")],
    out: Annotated[Path, typer.Option(help="The packet's folder.", metavar="DIR")],
    train: Annotated[int, typer.Option(help="Prompts to train on.", metavar="N")] = 12,
    heldout: Annotated[int, typer.Option(help="Prompts to hold out.", metavar="N")] = 8,
    prompt_field: Annotated[str | None, typer.Option(help=f"The prompt's field. {_FOUND}", metavar="F")] = None,
    answer_field: Annotated[str | None, typer.Option(help=f"The answer's field. {_FOUND}", metavar="F")] = None,
    no_answer: Annotated[bool, typer.Option("--no-answer", help="The reward needs no answer field.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for every prompt.", metavar="TEXT")] = None,
    salt: Annotated[str, typer.Option(help="Another salt draws another sample.", metavar="TEXT")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Freeze a sample of a data file's prompts into a packet."""
    from rlqual import packets

    packet = packets.freeze(
        file,
        out,
        train=train,
        heldout=heldout,
        prompt_field=prompt_field,
        answer_field=answer_field,
        no_answer=no_answer,
        system=system,
        salt=salt,
        progress=lambda rows: print(f"Read {rows:,} rows", file=sys.stderr),
    )
    _warn_of_decimal_commas([str(row.fields.get("answer")) for row in packet.train + packet.heldout])
    if as_json:
        print_json({"packet": str(out), "sha256": packet.sha256, "manifest": packet.manifest})
        return
    options, rows = packet.manifest["options"], packet.manifest["source"]["rows"]
    answers = f"answers from `{options['answer_field']}`" if options["answer_field"] else "no answers"
    print(printable(f"Froze {train} training and {heldout} held-out prompts of {rows:,} rows into {out}"))
    print(printable(f"Prompts from `{options['prompt_field']}`, {answers}. Packet SHA-256 {packet.sha256[:12]}."))
    print(printable(f"Use it in a recipe as `packet: {out}`."))


def _warn_of_decimal_commas(answers: list[str]) -> None:
    """Answers are kept as written, since `1,5` may as well be a list."""
    doubtful = [answer for answer in answers if re.fullmatch(r"-?[\d.\s]+,(\d{1,2}|\d{4,})", answer)]
    if doubtful and all(re.fullmatch(r"-?[\d.,\s]+", answer) for answer in answers):
        print(
            printable(f"Warning: the answer `{doubtful[0][:40]}` is kept as written. If that is a decimal comma,"),
            "the built-in rewards will misread it: save the file with decimal points, and freeze it again.",
            file=sys.stderr,
        )
