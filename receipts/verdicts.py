"""Whether what a trusted receipt says about a run is good enough."""

from collections.abc import Iterator, Sequence
from typing import Any

from rlqual.text import suggest


def verdict_problems(predicate: dict[str, Any], require: Sequence[str], strict: bool = False) -> Iterator[str]:
    gates = predicate.get("gates")
    if not isinstance(gates, list) or not all(map(_is_result, gates)):
        yield "the receipt's gate results are malformed"
        return
    failed = [result for result in gates if result["status"] == "fail" and result["gate"] not in accepted(predicate)]
    if (verdict := predicate.get("verdict")) != "qualified":
        first = f": {failed[0]['gate']} failed in arm {failed[0]['arm']}" if failed else ""
        yield f"the verdict is {verdict}, not qualified{first}"
    elif failed or not any(result["status"] == "pass" for result in gates):
        yield "the verdict is qualified, but the receipt's own gate results do not bear that out"
    names = {result["gate"] for result in gates}
    if strict:
        require = [*(result["gate"] for result in gates if result["gate"] != "convergence"), *require]
    for gate in dict.fromkeys(require):
        if gate not in names:
            yield f"the required gate {gate} is not in this receipt.{suggest(gate, names)}"
            continue
        for arm in dict.fromkeys(result["arm"] for result in gates):
            statuses = {result["status"] for result in gates if (result["arm"], result["gate"]) == (arm, gate)}
            if statuses != {"pass"}:
                status = min(statuses - {"pass"}, default="absent")
                yield f"the required gate {gate} did not pass in arm {arm}: its status is {status}"


def not_measured(predicate: dict[str, Any]) -> list[str]:
    gates = predicate.get("gates")
    results = filter(_is_result, gates if isinstance(gates, list) else [])
    return list(dict.fromkeys(result["gate"] for result in results if result["status"] == "unmeasured"))


def waived(predicate: dict[str, Any]) -> list[str]:
    gates = predicate.get("waived")
    return list(map(str, gates)) if isinstance(gates, list) else []


def accepted(predicate: dict[str, Any]) -> dict[str, str]:
    """By gate: the reason to launch although it failed."""
    reasons = predicate.get("accepted")
    return reasons if isinstance(reasons, dict) else {}


def _is_result(result: object) -> bool:
    return isinstance(result, dict) and all(isinstance(result.get(key), str) for key in ("arm", "gate", "status"))
