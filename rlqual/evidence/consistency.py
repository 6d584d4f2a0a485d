from rlqual.evidence.views import ArmEvidence


def contradictions(arm: ArmEvidence) -> list[str]:
    return []
