"""report.html: one page that loads nothing and runs nothing."""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from rlqual import __version__
from rlqual.evidence.views import ArmEvidence, RunEvidence
from rlqual.gates.result import Judgement
from rlqual.report import phrases, restart, samples
from rlqual.report.outline import outline
from rlqual.text import printable

_MOST_ARMS = 8  # shown in detail, those with a failure first; the table of gates has them all
_LONGEST_RECIPE = 8000


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlqual.report", "templates"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": phrases.number, "shown": phrases.shown, "line": phrases.line, "prose": _prose}
    return environment.get_template("page.html.jinja")


def page(run: RunEvidence, judgement: Judgement) -> str:
    style = resources.files("rlqual.report").joinpath("report.css").read_text(encoding="utf-8")
    failing = {failure.arm for failure in judgement.failures}
    detailed = sorted(run.arms, key=lambda arm: arm.name not in failing)[:_MOST_ARMS]
    return _template().render(
        header=run.header,
        report=outline(judgement),
        arms=[_arm(run, arm, judgement) for arm in detailed],
        arms_left_out=len(run.arms) - len(detailed),
        frame=restart,
        style=Markup(style),
        style_sha256=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        version=__version__,
    )


def _arm(run: RunEvidence, arm: ArmEvidence, judgement: Judgement) -> dict[str, Any]:
    failure = next((failure for failure in judgement.failures if failure.arm == arm.name), None)
    undrawn = []

    def attempt(what: str, draw: Callable[[ArmEvidence], object]) -> object:
        """Records that contradict each other cost their own section, and the page says so."""
        try:
            return draw(arm)
        except (ValueError, LookupError, ArithmeticError, TypeError) as error:
            undrawn.append(f"The {what} cannot be drawn from this evidence ({phrases.line(error, 200)}).")
            return None

    return {
        "name": arm.name,
        "trainer": arm.declared.trainer if arm.declared else None,
        "phases": arm.phases,
        "results": [result for result in judgement.results if result.arm == arm.name],
        "plots": attempt("curves", restart.plots),
        "pairs": attempt("comparison with the resumed run", restart.pairs),
        "heldout": attempt("held-out comparison", restart.heldout_agreement),
        "rollouts": attempt("samples", lambda arm: samples.shown_rollouts(arm, failure)),
        "recipe": _recipe(run, arm.name),
        "undrawn": undrawn,
    }


def _recipe(run: RunEvidence, arm: str) -> str:
    arms = (run.header.recipe or {}).get("arms")
    keys = arms.get(arm) if isinstance(arms, dict) else None
    if not isinstance(keys, dict):
        return ""
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in keys.items())
    return "\n".join(lines)[:_LONGEST_RECIPE]


def _prose(text: str) -> Markup:
    """Escaped, with what stands in backticks set as code."""
    parts = enumerate(re.split(r"`([^`]+)`", printable(text)))
    return Markup().join(Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts)


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
