"""The evidence that checks ask for, and which lack of it the user chose. Any other withholds the verdict.

A check that lacks its evidence leaves its gate unmeasured, and the others still look.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rlqual.evidence import Declaration, PhaseEvidence
from rlqual.evidence.records import Plan
from rlqual.gates.case import Case, Unmeasured

Check = Callable[[Case], None]
QUICK = "--quick"
RANDOM_REWARD = "the reward is declared random"
NONDETERMINISTIC = "the stack is declared nondeterministic"


@dataclass(frozen=True)
class Need:
    name: str  # its key in `Declaration.unsaved`
    met: Callable[[Case], bool]
    lack: str
    keyword: str = ""  # by which a user may choose to go without it

    def require(self, case: Case) -> None:
        if not self.met(case):
            raise case.lacks(self.name, self.lack, self.keyword)


def needs(need: Need) -> Callable[[Check], Check]:
    def guard(check: Check) -> Check:
        @functools.wraps(check)
        def guarded(case: Case) -> None:
            need.require(case)
            check(case)

        return guarded

    return guard


ROLLOUTS = Need("rollouts", lambda case: any(b.samples for b in case.continuous.batches), "no rollout was recorded")
TRAINED_ROWS = Need("rows", lambda case: any(s.segments for s in case.continuous.steps), "no trained row was recorded")
PROBES = Need(
    "probes",
    lambda case: any(step.index in step.workers[0].probes for step in case.continuous.steps),
    "no optimizer step was recorded",
)
STOP_TOKENS = Need(
    "stop tokens",
    lambda case: case.declared.sampling.stops is not None,
    "no stop token is declared, so it is not known where responses end",
    "sampling.stop_tokens",
)
RESTART = Need(
    "restart", lambda case: not case.arm.plan.waivers.quick, "--quick launches once, so nothing was restarted", QUICK
)


def why_not_replayed(phase: PhaseEvidence) -> str:
    ended, order = phase.replay_outcome, phase.order
    if order is None or phase.replay:
        return "the model was not replayed"
    reason = f"the replay did not finish: {ended.reason.rstrip('.')}" if ended else "the replay has not run"
    return reason if order.own_model else f"{reason}. `rlqual replay DIR` finishes it, here or on another machine"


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
