"""The events that the real job will meet, and whether this run judged an update after each."""

from rlqual.evidence import ArmEvidence, Timeline
from rlqual.evidence.declaration import NO_SIGNAL
from rlqual.reference.slopes import carries_signal


def events_before(arm: ArmEvidence, update: int) -> list[str]:
    """Those that come right before this update of the continuous phase."""
    return [name for name, after in arm.declared.events.items() if update - 1 in after] if arm.declared else []


def events_met(arm: ArmEvidence) -> dict[str, bool]:
    timeline = Timeline([arm.continuous])
    if arm.declared is None or arm.damage or not timeline.steps:
        return {}
    events = dict(arm.declared.events)
    if NO_SIGNAL in events:
        events[NO_SIGNAL] = [
            step.index
            for step in timeline.steps
            if not any(carries_signal(row, timeline.sample_of(row)) for row in step.trained_rows)
        ]
    return {name: any(update < timeline.steps[-1].index for update in after) for name, after in events.items()}
