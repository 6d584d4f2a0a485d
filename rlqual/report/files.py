"""The reports that lie in a run folder, under its receipt."""

import logging
from collections.abc import Callable
from pathlib import Path

from rlqual.evidence.views import RunEvidence
from rlqual.files import write_atomically
from rlqual.gates.result import Judgement
from rlqual.report.junit import junit
from rlqual.report.markdown import summary
from rlqual.report.page import page
from rlqual.report.phrases import line

# Smallest first, for a disk that is nearly full.
REPORTS: dict[str, Callable[[RunEvidence, Judgement], bytes]] = {
    "summary.md": lambda run, judgement: summary(run.header.name, judgement).encode(),
    "junit.xml": lambda run, judgement: junit(run.header.name, judgement),
    "report.html": lambda run, judgement: page(run, judgement).encode(),
}


def write_reports(folder: Path, run: RunEvidence, judgement: Judgement) -> None:
    """A report that fails costs neither another nor the receipt."""
    for name, render in REPORTS.items():
        try:
            write_atomically(folder / name, render(run, judgement))
        except Exception as error:
            logging.getLogger(__name__).warning("%s was not written: %s", line(folder / name), line(repr(error), 300))
