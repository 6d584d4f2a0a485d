"""Runs every gate on every arm, and orders the failures."""

import dataclasses
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlqual.errors import OWN_BUG
from rlqual.evidence.consistency import contradictions
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.views import ArmEvidence, RunEvidence
from rlqual.gates import convergence
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.chain import adam, heldout, inputs, resume, signal
from rlqual.gates.consequences import explained
from rlqual.gates.inferred_settings import completed
from rlqual.gates.names import CHAIN, GATE_NAMES
from rlqual.gates.partial import PARTIAL_GATES
from rlqual.gates.phrases import some
from rlqual.gates.replay import advantages, config, data, gradient, logprobs, rewards, sampler, tokens, update
from rlqual.gates.result import Breakage, GateResult, Judgement, Status
from rlqual.gates.waivers import QUICK, waiver_of

# In the order of the stages that they judge, so that the earliest failure is the likely root.
GATES: dict[str, Callable[[Case], None]] = {
    "input-audit": inputs.input_audit,
    "effective-config": config.effective_config,
    "data-ledger": data.data_ledger,
    "sampler-weights": sampler.sampler_weights,
    "token-ledger": tokens.token_ledger,
    "reward-replay": rewards.reward_replay,
    "mixed-reward-groups": signal.mixed_reward_groups,
    "advantage-replay": advantages.advantage_replay,
    "nonzero-masked-advantages": signal.nonzero_masked_advantages,
    "logprob-agreement": logprobs.logprob_agreement,
    "finite-gradients": signal.finite_gradients,
    "gradient-replay": gradient.gradient_replay,
    "adam-state-change": adam.adam_state_change,
    "update-replay": update.update_replay,
    "resume-recovery": resume.resume_recovery,
    "heldout-equality": heldout.heldout_equality,
    "convergence": convergence.convergence,
}


def judge(run: RunEvidence) -> Judgement:
    arms = [_with_contradictions(arm) for arm in run.arms]
    results = [result for arm in arms for result in _judge_arm(arm)]
    failures = sorted((result for result in results if result.rejects), key=_earliness)
    breakages = [breakage for arm in arms for breakage in _breakages(arm)]
    breakages += [Breakage(f"Arm {r.arm}, {r.gate}: {r.cause}", "own bug") for r in results if r.own_error]
    notes = list(dict.fromkeys(note for arm in arms for note in _notes(arm)))
    return Judgement(results, failures, breakages, notes, [arm.name for arm in arms if _never_trained(arm)])


def judge_arm(arm: ArmEvidence) -> list[GateResult]:
    return _judge_arm(_with_contradictions(arm))


def judge_gate(arm: ArmEvidence, name: str) -> GateResult:
    return _judge_gate(_with_contradictions(arm), name)


def _with_contradictions(arm: ArmEvidence) -> ArmEvidence:
    """Records that do not fit together are damage."""
    return arm if arm.damage else dataclasses.replace(arm, damage=contradictions(arm))


def _judge_arm(arm: ArmEvidence) -> list[GateResult]:
    results: list[GateResult] = []
    for name in GATE_NAMES:
        link = next((result.gate for result in results if name in CHAIN and result.rejects), None)
        if link:
            results.append(GateResult(arm.name, name, Status.BLOCKED, True, f"Blocked by {link}.", explained_by=link))
        else:
            results.append(_judge_gate(arm, name))
    failures = sorted((result for result in results if result.status is Status.FAIL), key=_earliness)
    return [explained(result, failures) for result in results]


def _judge_gate(arm: ArmEvidence, name: str) -> GateResult:
    case = Case(arm, arm.declared or Declaration(updates=1, split_after=1))
    crash = None
    try:
        with np.errstate(all="ignore"), case.check(name):  # NaN fails every comparison that a pass needs
            case.declared = completed(case.declared, case.continuous)
            _run_gate(name, case)
    except Exception as error:
        crash = error
    result = GateResult(
        arm.name,
        name,
        Status.UNMEASURED,
        required=name != "convergence" or name in arm.plan.require,
        measured=case.measured,
        not_exercised=case.not_exercised,
        warnings=case.warnings,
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


def _run_gate(name: str, case: Case) -> None:
    """Evidence that no recorder wrote, such as another trainer's dumps, may support a weaker form of a gate."""
    try:
        if name in case.declared.absent:
            raise Unmeasured(case.declared.absent[name])
        if case.arm.plan.waivers.quick and name in ("resume-recovery", "heldout-equality"):
            raise Unmeasured("--quick launches once, so nothing was restarted", QUICK)
        GATES[name](case)
    except Unmeasured:
        phase = case.arm.continuous
        if name not in PARTIAL_GATES or not phase.finished or any(worker.start for worker in phase.workers):
            raise
        PARTIAL_GATES[name](case)


def _failed(result: GateResult, mismatches: list[Failed], case: Case) -> GateResult:
    first, *others = mismatches
    own = case.declared.advice
    advice = (own.get(f"{result.gate}:{one.topic}") or own.get(result.gate) or one.advice for one in mismatches)
    causes = [f"{_where(f'Arm {result.arm}', first.place)}: {first.cause}."]
    causes += [f"{_where('Also', other.place)}: {other.cause}." for other in others]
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


def _where(opening: str, place: Place) -> str:
    return ", ".join(filter(None, [opening, place.phase and f"{place.phase} phase", place.label]))


def _earliness(result: GateResult) -> tuple[int, ...]:
    return *Place(result.phase, result.update).time, list(GATES).index(result.gate)


def _never_trained(arm: ArmEvidence) -> bool:
    return not (arm.damage or arm.continuous.finished or arm.continuous.steps)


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
    nondeterministic = (
        f"Arm {arm.name} is declared nondeterministic: its resume is judged on exact restoration, data order and "
        "schedule, and its held-out check on the live model against its export."
    )
    if arm.declared.deterministic or not any(worker.start for worker in arm.continuous.workers):
        return arm.declared.notes
    return [*arm.declared.notes, nondeterministic]


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")
