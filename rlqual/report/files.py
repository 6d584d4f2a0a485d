"""The reports that lie in a run folder, under its receipt."""

import logging
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from rlqual.evidence.views import RunEvidence
from rlqual.files import write_atomically
from rlqual.gates.result import GateResult, Judgement, Status, Verdict
from rlqual.report.markdown import summary
from rlqual.report.outline import outline, telling_results
from rlqual.report.page import page
from rlqual.report.phrases import line, shown

# Smallest first, for a disk that is nearly full.
REPORTS: dict[str, Callable[[RunEvidence, Judgement], bytes]] = {
    "summary.md": lambda run, judgement: summary(run.header.name, judgement).encode(),
    "junit.xml": lambda run, judgement: junit(run.header.name, judgement),
    "report.html": lambda run, judgement: page(run, judgement).encode(),
}

_COUNTED = {"tests": ".//testcase", "failures": ".//failure", "errors": ".//error", "skipped": ".//skipped"}


def write_reports(folder: Path, run: RunEvidence, judgement: Judgement) -> None:
    """A report that fails costs neither another nor the receipt."""
    for name, render in REPORTS.items():
        try:
            write_atomically(folder / name, render(run, judgement))
        except Exception as error:
            logging.getLogger(__name__).warning("%s was not written: %s", line(folder / name), line(repr(error), 300))


def junit(name: str, judgement: Judgement) -> bytes:
    """A suite for each arm, and a case for each gate. It is green only if the run qualified."""
    name = line(name, 200)
    root = Element("testsuites", name=f"rlqual {name}")
    results = telling_results(judgement)
    for arm in dict.fromkeys(result.arm for result in results):
        suite = SubElement(root, "testsuite", name=f"{name}.{line(arm, 64)}")
        for result in results:
            if result.arm == arm:
                _add_gate(suite, result, judgement.verdict)
    _add_completion(SubElement(root, "testsuite", name=name), judgement)
    for element in (root, *root):
        element.attrib |= {count: str(len(element.findall(path))) for count, path in _COUNTED.items()}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _add_gate(suite: Element, result: GateResult, verdict: Verdict) -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=line(result.gate, 64))
    cause = line(result.cause)
    if result.accepted:
        SubElement(case, "skipped", message=f"failed, and accepted ({line(result.accepted)}): {cause}")
    elif result.waiver:
        SubElement(case, "skipped", message=f"waived ({line(result.waiver)}): {cause}")
    elif result.status is Status.FAIL:
        SubElement(case, "failure", message=cause).text = f"{cause}\n{line(result.advice)}".strip()
    elif result.status is not Status.PASS:
        withholds_the_verdict = result.withholds and verdict is Verdict.INCONCLUSIVE
        SubElement(case, "error" if withholds_the_verdict else "skipped", message=f"{result.status.value}: {cause}")
    details = [f"{line(key, 80)}: {line(shown(value))}" for key, value in result.measured.items()]
    details += [f"not exercised: {line(check)}" for check in result.not_exercised]
    if details:
        SubElement(case, "system-out").text = "\n".join(details)


def _add_completion(suite: Element, judgement: Judgement) -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name="run-completed")
    unexplained = judgement.verdict is Verdict.INCONCLUSIVE and not any(r.withholds for r in telling_results(judgement))
    if judgement.broke_off or unexplained:
        report = outline(judgement)
        problems = report.broke_off or [report.headline]
        SubElement(case, "error", message=problems[0]).text = "\n".join([*problems, *report.next_steps])
