"""The rule for keys that name gates, be they in a recipe, in a check file or on the command line."""

from collections.abc import Iterator, Mapping, Sequence

from rlqual.text import suggest


def gate_problems(
    require: Sequence[str], allow_unmeasured: Sequence[str], accept: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Each as the key, and what to say after its name."""
    if not (require or allow_unmeasured or accept):
        return
    from rlqual.gates.table import GATE_NAMES  # it loads every gate, and most recipes name none

    for key, gates in (("require", require), ("allow_unmeasured", allow_unmeasured), ("accept", accept)):
        for name in gates:
            if name not in GATE_NAMES:
                hint = suggest(name, GATE_NAMES) or f" The gates are: {', '.join(GATE_NAMES)}."
                yield key, f"names `{name}`, which is no gate.{hint}"
    for name, reason in accept.items():
        if not reason.strip():
            yield "accept", f"needs a reason for `{name}`, which the receipt carries."
