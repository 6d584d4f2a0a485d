"""Which results an earlier failure accounts for, so that a user mends the root and not its echoes."""

import dataclasses

from rlqual.gates.result import GateResult, Status

# By gate, or by gate and the start of a mismatch's topic: the gates that read what it found wrong.
_ECHOES = {
    "input-audit": ("sampler-weights", "token-ledger", "resume-recovery", "heldout-equality"),
    "effective-config:sampling": ("data-ledger", "token-ledger", "logprob-agreement"),
    "effective-config:sampling.temperature": ("mixed-reward-groups", "gradient-replay"),
    "effective-config:model": ("logprob-agreement", "finite-gradients", "gradient-replay", "update-replay"),
    "effective-config:reward": ("reward-replay",),
    "effective-config:objective": ("token-ledger", "advantage-replay", "gradient-replay"),
    "effective-config:optimizer": ("adam-state-change", "update-replay"),
    "data-ledger": ("advantage-replay", "token-ledger", "resume-recovery"),
    "sampler-weights": ("logprob-agreement",),
    "token-ledger": ("nonzero-masked-advantages", "logprob-agreement", "gradient-replay"),
    "reward-replay": ("mixed-reward-groups", "finite-gradients", "resume-recovery"),
    "mixed-reward-groups": ("gradient-replay", "update-replay"),
    "advantage-replay": ("nonzero-masked-advantages",),
    "nonzero-masked-advantages": ("gradient-replay", "update-replay"),
    "logprob-agreement": ("gradient-replay",),
    "finite-gradients": ("logprob-agreement", "sampler-weights", "gradient-replay", "update-replay"),
    "gradient-replay": ("sampler-weights", "convergence"),
    "adam-state-change": ("update-replay", "convergence"),
}


def explained(result: GateResult, failures: list[GateResult]) -> GateResult:
    """`failures` are all of the result's arm, the earliest first."""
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
    if failure.gate == "resume-recovery":
        return result.phase == "resume"
    found = [f"{failure.gate}:{topic}" for topic in failure.topics]
    return any(result.gate in gates and any(name.startswith(key) for name in found) for key, gates in _ECHOES.items())
