"""`rlqual keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from rlqual.cli.output import JsonFlag, print_json
from rlqual.receipts.keys import ask_passphrase, generate_keys
from rlqual.text import printable


def keygen(
    out: Annotated[Path, typer.Option(help="The folder for rlqual.key and rlqual.pub.", metavar="DIR")],
    encrypt: Annotated[
        bool, typer.Option("--encrypt", help="Encrypt the key with RLQUAL_KEY_PASSPHRASE, or ask for a passphrase.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a key pair for signing receipts."""
    key = generate_keys(out, ask_passphrase("the new key", confirm=True) if encrypt else None)
    if as_json:
        print_json({"private_key": str(key.path), "public_key": str(key.public_path), "key_id": key.key_id})
        return
    print(f"Made the Ed25519 key {key.key_id[:12]}{', encrypted' if encrypt else ''}.")
    print(printable(f"Keep secret, and sign with: {key.path}"))
    print(printable(f"Hand out, to verify with:   {key.public_path}"))
