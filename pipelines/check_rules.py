"""What a check may ask for, whether by flag or in a file. `where` names that flag or line."""

import math

from rlqual.errors import InputError
from rlqual.gates.names import GATE_NAMES
from rlqual.text import suggest


def check_gate(gate: str, where: str) -> None:
    if gate not in GATE_NAMES:
        hint = suggest(gate, GATE_NAMES) or f" The gates are {', '.join(GATE_NAMES)}."
        raise InputError(f"{where}: there is no gate `{gate}`.{hint}")


def check_required_gate(gate: str, where: str) -> None:
    check_gate(gate, where)
    if gate == "convergence":
        raise InputError(f"{where}: a check is too short to measure `convergence`. Use a recipe and `rlqual run`.")


def check_split(split_after: int | None, updates: int | None, where: str) -> None:
    if updates and split_after and split_after >= updates:
        raise InputError(f"{where} must be less than the {updates} updates, as an update must follow the restart.")


def check_timeout(seconds: object, where: str) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise InputError(f"{where} must be a number of seconds above 0.")
