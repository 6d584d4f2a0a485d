from pathlib import Path

from rlqual.capture.session import Options
from rlqual.evidence.records import Waivers
from tests.check.support import check_in, warm

LOOP = str(Path(__file__).with_name("loop.py"))
ONE_PASS = 18  # tokens: two rows of three and six


def check_loop(folder, words, *, model="-", quick=False, **options):
    """`ddp`, `fsdp` and `fsdp1` among the words take two workers."""
    processes = 2 if {"ddp", "fsdp", "fsdp1"} & set(words.split()) else 1
    command = [*warm(LOOP, processes), str(model), *words.split()]
    return check_in(folder, command, Options(**{"updates": 3} | options), waivers=Waivers(quick=quick))
