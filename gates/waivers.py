"""Which blind spots the user chose. Any other withholds the verdict."""

from collections.abc import Iterable

from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import Plan
from rlqual.gates.case import Unmeasured

QUICK = "--quick"
RANDOM_REWARD = "the reward is declared random"
NONDETERMINISTIC = "the stack is declared nondeterministic"


def waiver_of(gate: str, blind_spots: Iterable[Unmeasured], plan: Plan, declared: Declaration) -> str:
    """The user's words that cover every blind spot of a gate; empty if one is left."""
    if gate in plan.waivers.allow_unmeasured:
        return "allowed to stay unmeasured"
    words = [_words_for(spot.needs, plan, declared) for spot in blind_spots]
    return ", ".join(dict.fromkeys(words)) if all(words) and gate not in plan.require else ""


def _words_for(needs: str, plan: Plan, declared: Declaration) -> str:
    said = {
        QUICK: plan.waivers.quick,
        RANDOM_REWARD: declared.reward.random,
        NONDETERMINISTIC: not declared.deterministic,
    }
    if said.get(needs):
        return needs
    if not declared.omits(needs):
        return ""
    return "`training.replay: false`" if needs == "training.replay" else f"`{needs}` is left out"
