"""`rlqual freeze`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.common import JsonFlag, print_json
from rlqual.text import printable

_SOURCES = "JSON Lines, JSON, CSV, TSV or Parquet; a data set's folder; or its OWNER/NAME on the hub."
_FOUND = "Found by its name if left out. A dot reaches into a nested field."


def freeze(
    file: Annotated[Path, typer.Argument(help=_SOURCES, metavar="FILE")],
    out: Annotated[Path, typer.Option(help="The packet's folder.", metavar="DIR")],
    train: Annotated[int, typer.Option(help="Prompts to train on.", metavar="N")] = 12,
    heldout: Annotated[int, typer.Option(help="Prompts to hold out.", metavar="N")] = 8,
    prompt_field: Annotated[str | None, typer.Option(help=f"The prompt's field. {_FOUND}", metavar="F")] = None,
    answer_field: Annotated[str | None, typer.Option(help=f"The answer's field. {_FOUND}", metavar="F")] = None,
    no_answer: Annotated[bool, typer.Option("--no-answer", help="The reward needs no answer field.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for every prompt.", metavar="TEXT")] = None,
    system_field: Annotated[
        str | None, typer.Option(help=f"The system message's field, or '' for none. {_FOUND}", metavar="F")
    ] = None,
    split: Annotated[str | None, typer.Option(help="A data set's split; `train` if left out.", metavar="NAME")] = None,
    subset: Annotated[str | None, typer.Option(help="A data set's subset (configuration).", metavar="NAME")] = None,
    encoding: Annotated[str | None, typer.Option(help="If not Unicode or Windows-1252.", metavar="NAME")] = None,
    salt: Annotated[str, typer.Option(help="Another salt draws another sample.", metavar="TEXT")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Freeze a sample of a data file's prompts into a packet."""
    from rlqual import packets

    warnings = []

    def warn(text: str) -> None:
        warnings.append({"about": "data", "text": text})
        print(printable(f"Warning: {text}"), file=sys.stderr)

    packet = packets.freeze(
        file,
        out,
        train=train,
        heldout=heldout,
        prompt_field=prompt_field,
        answer_field=answer_field,
        no_answer=no_answer,
        system=system,
        system_field=system_field,
        split=split,
        subset=subset,
        encoding=encoding,
        salt=salt,
        warn=warn,
        progress=lambda rows: print(f"Read {rows:,} rows", file=sys.stderr),
    )
    if answer := _with_decimal_comma([str(row.fields.get("answer")) for row in packet.train + packet.heldout]):
        warn(
            f"the answer `{answer[:40]}` is kept as written. If that is a decimal comma, the built-in rewards will "
            "misread it: save the file with decimal points, and freeze it again."
        )
    if as_json:
        print_json({"packet": str(out), "sha256": packet.sha256, "manifest": packet.manifest, "warnings": warnings})
        return
    options, rows = packet.manifest["options"], packet.manifest["source"]["rows"]
    answers = f"answers from `{options['answer_field']}`" if options["answer_field"] else "no answers"
    if "system_field" in options:
        answers += f", system messages from `{options['system_field']}`"
    print(printable(f"Froze {train} training and {heldout} held-out prompts of {rows:,} rows into {out}"))
    print(printable(f"Prompts from `{options['prompt_field']}`, {answers}. Packet SHA-256 {packet.sha256[:12]}."))
    print(printable(f"Use it in a recipe as `packet: {out}`."))


def _with_decimal_comma(answers: list[str]) -> str | None:
    """Answers are kept as written, since `1,5` may as well be a list."""
    doubtful = [answer for answer in answers if re.fullmatch(r"-?[\d.\s]+,(\d{1,2}|\d{4,})", answer)]
    return doubtful[0] if doubtful and all(re.fullmatch(r"-?[\d.,\s]+", answer) for answer in answers) else None
