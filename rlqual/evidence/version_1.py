"""What the first release did not write down, and its records imply: which keys and keywords the user left out."""

from dataclasses import replace
from typing import Any

from rlqual.evidence.declaration import LOOP, settings_of
from rlqual.evidence.records import Start
from rlqual.evidence.views import ArmEvidence


def lift(arm: ArmEvidence, recipe: dict[str, Any] | None) -> None:
    declared = arm.plan.declared
    if declared and not declared.left_out and _without_replay(recipe, arm.name):
        arm.plan = replace(arm.plan, declared=replace(declared, left_out=["training.replay"]))
    for worker in (worker for phase in arm.phases for worker in phase.workers):
        start = worker.start
        if start and start.declared.trainer == LOOP and not start.declared.left_out:
            worker.start = replace(start, declared=replace(start.declared, left_out=_left_out(arm, start), absent={}))


def _without_replay(recipe: Any, arm: str) -> bool:
    try:
        return recipe["arms"][arm]["training"]["replay"] is False
    except (LookupError, TypeError):
        return False


def _left_out(arm: ArmEvidence, start: Start) -> list[str]:
    given = {
        "rows=": "data" in start.inputs.hashes,
        "encode=": start.inputs.prompt_tokens,
        "export=": any(worker.export for worker in arm.resume.workers),
        "reward=": "reward-replay" not in start.declared.absent,
    }
    keys = [key for key, value in settings_of(start.declared).items() if value is None]
    return keys + [keyword for keyword, shows in given.items() if not shows]
