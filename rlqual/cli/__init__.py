"""The command line. Commands are thin, and import what they need when they run."""

import sys

from rlqual.cli.app import app
from rlqual.cli.output import EXIT_BAD_INPUT
from rlqual.errors import RlqualError
from rlqual.text import printable


def main() -> None:
    try:
        app(prog_name="rlqual")
    except RlqualError as error:
        print(f"rlqual: {printable(str(error))}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
