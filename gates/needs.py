"""The evidence that checks ask for. A check that lacks it leaves its gate unmeasured, and the others still look."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from rlqual.gates.case import Case, Unmeasured
from rlqual.gates.waivers import QUICK

Check = Callable[[Case], None]


@dataclass(frozen=True)
class Need:
    name: str  # its key in `Declaration.unsaved`
    met: Callable[[Case], bool]
    lack: str
    keyword: str = ""  # by which a user may choose to go without it

    def lacking(self, case: Case) -> Unmeasured:
        return case.lacks(self.name, self.lack, self.keyword)


def needs(need: Need) -> Callable[[Check], Check]:
    def guard(check: Check) -> Check:
        @functools.wraps(check)
        def guarded(case: Case) -> None:
            if not need.met(case):
                raise need.lacking(case)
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
