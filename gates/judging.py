"""Runs every gate on every arm, and orders the failures."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import PHASES
from rlqual.evidence.views import ArmEvidence, RunEvidence
from rlqual.gates import convergence
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.chain import adam, heldout, inputs, resume, signal
from rlqual.gates.names import CHAIN, GATE_NAMES
from rlqual.gates.partial import PARTIAL_GATES, SavedArm
from rlqual.gates.replay import advantages, config, data, gradient, logprobs, rewards, sampler, tokens, update
from rlqual.gates.result import GateResult, Judgement, Status
from rlqual.gates.wording import some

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
_INCONSISTENT = "The records contradict each other"


def judge(run: RunEvidence) -> Judgement:
    results = [result for arm in run.arms for result in judge_arm(arm)]
    failures = sorted((result for result in results if result.status is Status.FAIL), key=_earliness)
    broke_off = [f"Arm {arm.name}: {problem}" for arm in run.arms for problem in _unfinished(arm)]
    broke_off += [f"Arm {r.arm}, {r.gate}: {r.cause}" for r in results if r.cause.startswith(_INCONSISTENT)]
    return Judgement(
        results, failures, broke_off, list(dict.fromkeys(note for arm in run.arms for note in _notes(arm)))
    )


def judge_arm(arm: ArmEvidence) -> list[GateResult]:
    results: list[GateResult] = []
    for name in GATE_NAMES:
        broken_link = next((r.gate for r in results if name in CHAIN and r.status is Status.FAIL), None)
        if broken_link:
            results.append(GateResult(arm.name, name, Status.BLOCKED, True, f"Blocked by {broken_link}."))
        else:
            results.append(judge_gate(arm, name))
    return results


def judge_gate(arm: ArmEvidence, name: str) -> GateResult:
    case = Case(arm, arm.declared or Declaration(updates=1, split_after=1))
    result = GateResult(
        arm.name,
        name,
        Status.PASS,
        required=name in CHAIN or name in arm.plan.require,
        measured=case.measured,
        not_exercised=case.not_exercised,
    )
    try:
        with np.errstate(all="ignore"):  # NaN fails every comparison that a pass needs
            _run_gate(name, case)
        if arm.damage:
            raise Unmeasured(f"the evidence is damaged ({some(arm.damage, 1)})")
    except Failed as failure:
        if arm.damage:  # a lost file must not read as a lost update
            reason = f"The evidence is damaged ({some(arm.damage, 1)}). In what is left, {failure.cause}."
            return dataclasses.replace(result, status=Status.UNMEASURED, cause=reason)
        return _failed(result, failure, case.declared)
    except Unmeasured as reason:
        return dataclasses.replace(result, status=Status.UNMEASURED, cause=_sentence(str(reason)))
    except (ValueError, LookupError, ArithmeticError) as error:  # lengths or names that do not fit together
        cause = f"{_INCONSISTENT} ({type(error).__name__}: {error})."
        return dataclasses.replace(result, status=Status.UNMEASURED, cause=cause)
    return result


def _run_gate(name: str, case: Case) -> None:
    """Evidence that no recorder wrote, such as another trainer's dumps, may support a weaker form of a gate."""
    try:
        if name in case.declared.absent:
            raise Unmeasured(case.declared.absent[name])
        GATES[name](case)
    except Unmeasured:
        if not (isinstance(case.arm, SavedArm) and name in PARTIAL_GATES):
            raise
        PARTIAL_GATES[name](case)


def _failed(result: GateResult, failure: Failed, declared: Declaration) -> GateResult:
    place = failure.place
    where = ", ".join(filter(None, [f"Arm {result.arm}", place.phase and f"{place.phase} phase", place.label]))
    own = declared.advice.get(f"{result.gate}:{failure.topic}") or declared.advice.get(result.gate)
    return dataclasses.replace(
        result,
        status=Status.FAIL,
        cause=f"{where}: {failure.cause}.",
        advice=own or failure.advice,
        phase=place.phase,
        update=place.update,
    )


def _earliness(result: GateResult) -> tuple[int, int, int]:
    phase = PHASES.index(result.phase) if result.phase in PHASES else -1
    return phase, result.update or 0, list(GATES).index(result.gate)


def _unfinished(arm: ArmEvidence) -> list[str]:
    problems = [f"damaged evidence: {problem}" for problem in arm.damage]
    for phase in arm.phases:
        if phase.outcome is None:
            problems.append(f"the {phase.name} phase {'never ended' if phase.workers else 'never ran'}")
        elif phase.outcome.status not in ("finished", "skipped"):
            problems.append(f"the {phase.name} phase broke off: {phase.outcome.reason}")
    return problems


def _notes(arm: ArmEvidence) -> list[str]:
    if arm.declared is None:
        return []
    nondeterministic = (
        f"Arm {arm.name} is declared nondeterministic: its resume is judged on exact restoration, data order and "
        "schedule, and its held-out check on the live model against its export."
    )
    return arm.declared.notes + ([] if arm.declared.deterministic else [nondeterministic])


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")
