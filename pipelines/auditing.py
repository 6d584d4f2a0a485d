"""Judging a run folder. This needs neither a recipe nor a model."""

from dataclasses import replace

from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.gates.judging import judge
from rlqual.gates.result import Judgement
from rlqual.pipelines import folders


def audit(folder: RunFolder) -> Judgement:
    """Every gate's result, from the evidence alone."""
    return judge(read_run(folder.path))


def audit_saved(folder: RunFolder) -> Judgement:
    """As `audit`, for anyone but the run's own driver: a run that is not over is never qualified."""
    unfinished = folders.why_unfinished(folder)
    if unfinished and not folder.header.exists():
        return Judgement([], [], [unfinished], [])
    judgement = audit(folder)
    return replace(judgement, broke_off=[unfinished, *judgement.broke_off]) if unfinished else judgement
