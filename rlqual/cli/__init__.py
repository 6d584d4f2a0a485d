"""The command line. Commands are thin, and import what they need when they run."""

import io
import sys
import traceback

from rlqual.cli.app import app
from rlqual.cli.common import EXIT_BAD_INPUT, EXIT_INCONCLUSIVE
from rlqual.errors import RlqualError
from rlqual.redaction import redact
from rlqual.text import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path or a log may hold what the locale cannot show
    try:
        app(prog_name="rlqual")
    except RlqualError as error:
        print(f"rlqual: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except Exception:  # Python's own status, 1, would read as "rejected"
        trace = printable(redact(traceback.format_exc()))
        print(f"{trace}rlqual: an unexpected error stopped the command.", file=sys.stderr)
        sys.exit(EXIT_INCONCLUSIVE)
