"""The one number that tells most about each gate, with its tolerance."""

from collections.abc import Callable
from typing import Any

from rlqual.gates.result import GateResult, Status
from rlqual.report.phrases import counted, line, number

Measured = dict[str, Any]


_WITHIN = " <= "


def figure(result: GateResult) -> str:
    """Empty where no number tells. Beside a failure, a count or a gap within its limit would read as an all-clear."""
    tell = _MEASURES.get(result.gate)
    if result.status is Status.PASS:
        tell = tell or _COUNTS.get(result.gate)
    elif result.status is not Status.FAIL and result.gate != "convergence":
        tell = None
    try:
        text = line(tell(result.measured), 40) if tell else ""
    except (LookupError, TypeError, ValueError):  # the gate stopped before it measured this
        return ""
    return "" if result.status is not Status.PASS and _WITHIN in text else text


def _against(measured: Measured, *pairs: tuple[str, str], unit: str = "") -> str:
    """Of the gaps that were measured, the one that is nearest to its limit, or furthest beyond it."""
    found = [(abs(measured[gap]), measured[limit]) for gap, limit in pairs if gap in measured and limit in measured]
    gap, limit = max(found, key=lambda pair: (not pair[0] <= pair[1], pair[0] / pair[1] if pair[1] else 0.0))
    sign = _WITHIN if gap <= limit else " > " if gap > limit else ", limit "
    digits = next((d for d in range(2, 7) if gap <= limit or number(gap, d) != number(limit, d)), 2)
    return f"{number(gap, digits)}{sign}{number(limit, digits)}{unit}"


def _heldout(measured: Measured) -> str:
    if measured.get("largest_gap") == 0 and measured.get("export_gap", 0) == 0:
        return f"{counted(measured['tokens'], 'token')} equal"
    if measured.get("largest_gap"):  # its tolerance has a relative part, so no single limit stands beside it
        return f"gap {number(measured['largest_gap'], 2)}"
    return _against(measured, ("export_gap", "export_tolerance"))


def _adam(measured: Measured) -> str:
    if "weights_moved_share" in measured:
        return f"{measured['weights_moved_share']:.1%} moved"
    return "" if measured["optimizer"] in (None, "adam", "adamw") else str(measured["optimizer"])


def _gradient_norm(measured: Measured) -> str:
    return f"norm {number(max(norm for norm in measured['gradient_norms'] if norm is not None))}"


_MEASURES: dict[str, Callable[[Measured], str]] = {
    "mixed-reward-groups": lambda m: f"{m['mixed']} of {m['groups']} mixed",
    "nonzero-masked-advantages": lambda m: counted(m["tokens"], "token"),
    "adam-state-change": _adam,
    "logprob-agreement": lambda m: _against(
        m, *((f"{whose}_gap", f"{whose}_tolerance") for whose in ("sampler", "trainer", "old", "reference"))
    ),
    "advantage-replay": lambda m: _against(m, ("largest_gap", "tolerance")),
    "gradient-replay": lambda m: _against(m, ("residual", "tolerance")),
    "update-replay": lambda m: _against(m, ("largest_error_ulps", "ulps_allowed"), unit=" ulp"),
    "convergence": lambda m: f"{m['before']:.2f} to {m['after']:.2f}",
}
_COUNTS: dict[str, Callable[[Measured], str]] = {
    "input-audit": lambda m: counted(m["prompts"], "prompt"),
    "finite-gradients": _gradient_norm,
    "resume-recovery": lambda m: "bit for bit" if m["bit_for_bit"] else "restored exactly",
    "heldout-equality": _heldout,
    "effective-config": lambda m: counted(m["settings"], "setting"),
    "data-ledger": lambda m: counted(m["groups"], "group"),
    "token-ledger": lambda m: counted(m["trained_tokens"], "token"),
    "reward-replay": lambda m: counted(m["completions"], "reward"),
    "sampler-weights": lambda m: counted(m["rollouts"], "rollout"),
}
