"""The one number that tells most about each gate, with its tolerance."""

from collections.abc import Callable
from typing import Any

from rlqual.gates.result import GateResult, Status
from rlqual.report.phrases import counted, line, number

Measured = dict[str, Any]


# By gate, the names of each gap and its limit.
_GAPS = {
    "logprob-agreement": [
        (f"{whose}_gap", f"{whose}_tolerance") for whose in ("sampler", "trainer", "old", "reference")
    ],
    "advantage-replay": [("largest_gap", "tolerance")],
    "gradient-replay": [("residual", "tolerance")],
    "update-replay": [("largest_error_ulps", "ulps_allowed")],
}


def figure(result: GateResult) -> str:
    """Empty where no number tells. Beside a failure, a count or a gap within its limit would read as an all-clear."""
    try:
        return line(_figure(result), 40)
    except (LookupError, TypeError, ValueError):  # the gate stopped before it measured this
        return ""


def _figure(result: GateResult) -> str:
    gate, passed = result.gate, result.status is Status.PASS
    if not passed and result.status is not Status.FAIL and gate != "convergence":
        return ""
    if gate in _GAPS:
        gap, limit = _worst(result.measured, _GAPS[gate])
        unit = " ulp" if gate == "update-replay" else ""
        return "" if gap <= limit and not passed else _against(gap, limit) + unit
    tell = _MEASURES | _COUNTS if passed else _MEASURES
    return tell[gate](result.measured) if gate in tell else ""


def _worst(measured: Measured, pairs: list[tuple[str, str]]) -> tuple[float, float]:
    """Of the gaps that were measured, the one that is nearest to its limit, or furthest beyond it."""
    found = [(abs(measured[gap]), measured[limit]) for gap, limit in pairs if gap in measured and limit in measured]
    return max(found, key=lambda pair: (not pair[0] <= pair[1], pair[0] / pair[1] if pair[1] else 0.0))


def _against(gap: float, limit: float) -> str:
    if gap <= limit:
        return f"{number(gap, 2)} <= {number(limit, 2)}"
    digits = next((digits for digits in range(2, 7) if number(gap, digits) != number(limit, digits)), 2)
    sign = " > " if gap > limit else ", limit "
    return f"{number(gap, digits)}{sign}{number(limit, digits)}"


def _heldout(measured: Measured) -> str:
    if measured.get("largest_gap") == 0 and measured.get("export_gap", 0) == 0:
        return f"{counted(measured['tokens'], 'token')} equal"
    if measured.get("largest_gap"):  # its tolerance has a relative part, so no single limit stands beside it
        return f"gap {number(measured['largest_gap'], 2)}"
    return _against(abs(measured["export_gap"]), measured["export_tolerance"])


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
