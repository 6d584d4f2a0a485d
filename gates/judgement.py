"""Runs every gate on every arm, and orders the failures."""

import dataclasses
import functools
import re
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlqual.errors import OWN_BUG
from rlqual.evidence import Declaration
from rlqual.evidence.consistency import contradictions
from rlqual.evidence.views import ArmEvidence, RunEvidence, Timeline
from rlqual.gates.case import Case, Failed, Place
from rlqual.gates.events import events_before, events_met
from rlqual.gates.inferred_settings import completed
from rlqual.gates.needs import waiver_of
from rlqual.gates.phrases import some
from rlqual.gates.result import Breakage, GateResult, Judgement, Status
from rlqual.gates.table import GATES, Gate

_UNDECLARED = Declaration(updates=1, split_after=1)
_DOTTED_KEY = re.compile(r"(?<![\w.])[A-Za-z]+\.[a-z_]+\b(?!\.\w|\()")


def judge(run: RunEvidence) -> Judgement:
    arms = [_with_contradictions(arm) for arm in run.arms]
    results = [result for arm in arms for result in _judge_arm(arm)]
    failures = sorted((result for result in results if result.rejects), key=_earliness)
    breakages = [breakage for arm in arms for breakage in _breakages(arm)]
    breakages += [Breakage(f"Arm {r.arm}, {r.gate}: {r.cause}", "own bug") for r in results if r.own_error]
    notes = list(dict.fromkeys(note for arm in arms for note in _notes(arm)))
    notes += dict.fromkeys(note for result in results for note in result.notes)
    events = {name: met for arm in arms for name, met in events_met(arm).items()}
    for met, words in ((True, "An update was judged after"), (False, "The real job will meet what this run did not")):
        if names := [name for name in events if events[name] == met]:
            notes.append(f"{words}: {', '.join(names)}.")
    for first in (first for first in failures[:1] if first.phase == "continuous"):
        if names := events_before(next(arm for arm in arms if arm.name == first.arm), first.update or 0):
            notes.append(f"The earliest failure shows in the first update after {' and '.join(names)}.")
    untrained = [arm.name for arm in arms if not (arm.damage or arm.continuous.finished or arm.continuous.steps)]
    return Judgement(results, failures, breakages, notes, untrained, events)


def judge_arm(arm: ArmEvidence) -> list[GateResult]:
    return _judge_arm(_with_contradictions(arm))


def judge_gate(arm: ArmEvidence, name: str) -> GateResult:
    return _judge_gate(_with_contradictions(arm), GATES[name], _completer(arm))


def _with_contradictions(arm: ArmEvidence) -> ArmEvidence:
    """Records that do not fit together are damage."""
    return arm if arm.damage else dataclasses.replace(arm, damage=contradictions(arm))


def _completer(arm: ArmEvidence) -> Callable[[], Declaration]:
    """The first gate calls it, so that a crash in it is reported as one in a gate is."""
    return functools.cache(lambda: completed(arm.declared or _UNDECLARED, Timeline([arm.continuous])))


def _judge_arm(arm: ArmEvidence) -> list[GateResult]:
    results: list[GateResult] = []
    complete, broken_link = _completer(arm), None
    for gate in GATES.values():
        if gate.chain and broken_link:
            cause = f"Blocked by {broken_link}."
            results.append(GateResult(arm.name, gate.name, Status.BLOCKED, True, cause, explained_by=broken_link))
            continue
        results.append(_judge_gate(arm, gate, complete))
        if gate.chain and results[-1].rejects:
            broken_link = gate.name
    failures = sorted((result for result in results if result.status is Status.FAIL), key=_earliness)
    names = arm.declared.names if arm.declared else {}
    return [_in_the_trainers_words(_explained(result, failures), names) for result in results]


def _in_the_trainers_words(result: GateResult, names: dict[str, str]) -> GateResult:
    def reworded(text: str) -> str:
        return _DOTTED_KEY.sub(lambda key: names.get(key[0].lower(), key[0]), text)

    warnings = [dataclasses.replace(warning, text=reworded(warning.text)) for warning in result.warnings]
    return dataclasses.replace(result, cause=reworded(result.cause), advice=reworded(result.advice), warnings=warnings)


def _judge_gate(arm: ArmEvidence, gate: Gate, complete: Callable[[], Declaration]) -> GateResult:
    case, name, crash = Case(arm, arm.declared or _UNDECLARED), gate.name, None
    try:
        with np.errstate(all="ignore"):  # NaN fails every comparison that a pass needs
            case.declared = complete()
            _run_checks(gate, case)
    except Exception as error:
        crash = error
    result = GateResult(
        arm.name,
        name,
        Status.UNMEASURED,
        required=not gate.optional or name in arm.plan.require,
        measured=case.measured,
        not_exercised=case.not_exercised,
        warnings=case.warnings,
        notes=case.notes,
        caveats=list(dict.fromkeys(case.caveats)),
    )
    mismatches = sorted(case.mismatches.values(), key=lambda mismatch: mismatch.place.time)
    if arm.damage:  # a lost file must not read as a lost update
        left = f" In what is left, {mismatches[0].cause}." if mismatches else ""
        return dataclasses.replace(result, cause=f"The evidence is damaged ({some(arm.damage, 1)}).{left}")
    if mismatches:
        result = _failed(result, mismatches, case)
    if crash:
        frame = traceback.extract_tb(crash.__traceback__)[-1]
        where = f"{type(crash).__name__} in {Path(frame.filename).name}, line {frame.lineno}: {crash}"
        cause = f"{result.cause} The gate crashed ({where}). {OWN_BUG}".lstrip()
        return dataclasses.replace(result, cause=cause, own_error=True)
    if mismatches:
        return result
    if blind_spots := case.blind_spots.values():
        cause = " ".join(dict.fromkeys(_sentence(spot.reason) for spot in blind_spots))
        waiver = waiver_of(name, blind_spots, arm.plan, case.declared) if result.required else ""
        return dataclasses.replace(result, cause=cause, waiver=waiver)
    return dataclasses.replace(result, status=Status.PASS)


def _run_checks(gate: Gate, case: Case) -> None:
    if gate.name in case.declared.absent:
        case.could_not_look(case.declared.absent[gate.name])
        return
    if gate.name in case.declared.unseen:
        case.could_not_look(case.declared.unseen[gate.name])
    for check in gate.checks:
        with case.check(check.__name__):
            check(case)
    if case.mismatches:
        case.measured.pop("weaker_form_held", None)


def _failed(result: GateResult, mismatches: list[Failed], case: Case) -> GateResult:
    first, *others = mismatches
    own = case.declared.advice
    advice = (own.get(f"{result.gate}:{one.topic}") or own.get(result.gate) or one.advice for one in mismatches)
    causes = [first.told(f"Arm {result.arm}"), *(other.told("Also") for other in others)]
    return dataclasses.replace(
        result,
        status=Status.FAIL,
        cause=" ".join(causes),
        advice=" ".join(dict.fromkeys(advice)),
        phase=first.place.phase,
        update=first.place.update,
        topics=[mismatch.topic for mismatch in mismatches],
        accepted=case.arm.plan.waivers.accept.get(result.gate, ""),
    )


def _explained(result: GateResult, failures: list[GateResult]) -> GateResult:
    """Names the earlier failure that accounts for a result, so that a user mends the root and not its echoes."""
    if result.status is Status.FAIL:
        failures = failures[: failures.index(result)]
    elif not result.withholds or result.explained_by or result.own_error:
        return result
    root = next((failure for failure in failures if _echoes_in(failure, result)), None)
    if root is None:
        return result
    cause = f"{result.cause} The earlier failure of {root.gate} explains this, so mend that first."
    return dataclasses.replace(result, cause=cause, explained_by=root.gate)


def _echoes_in(failure: GateResult, result: GateResult) -> bool:
    gate = GATES[failure.gate]
    if gate.explains_phase:
        return result.phase == gate.explains_phase
    topics = [*failure.topics, *(key.partition(".")[0] for key in failure.topics)]
    return result.gate in gate.explains or any(result.gate in gate.explains_by_topic.get(t, ()) for t in topics)


def _earliness(result: GateResult) -> tuple[int, ...]:
    return *Place(result.phase, result.update).time, GATES[result.gate].stage


def _breakages(arm: ArmEvidence) -> list[Breakage]:
    found = [Breakage(f"Arm {arm.name}: damaged evidence: {problem}", "damage") for problem in arm.damage]
    for phase in arm.phases:
        subject = f"Arm {arm.name}: the {phase.name} phase"
        if phase.outcome is None:
            found.append(Breakage(f"{subject} {'never ended' if phase.workers else 'never ran'}"))
        elif phase.outcome.status not in ("finished", "skipped"):
            found.append(Breakage(f"{subject} broke off: {phase.outcome.reason}", phase.outcome.kind))
    return found


def _notes(arm: ArmEvidence) -> list[str]:
    if arm.declared is None:
        return []
    on_the_live_model = any(worker.replayed_updates for worker in arm.continuous.workers) and not arm.continuous.replay
    older = f"Arm {arm.name} is of format version 1, whose replay ran on the trainer's live model."
    return [*arm.declared.notes, *([older] if on_the_live_model else [])]


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")
