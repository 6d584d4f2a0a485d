"""Tells how many updates a check takes, and after each how much time is left."""

import math
import time
from collections.abc import Callable

from rlqual.capture import COST
from rlqual.capture.session import Session
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import PHASES

_REPLAY_UPDATES = 1  # a replay takes about as long as one launch and so many updates


class Pace:
    def __init__(self, session: Session, declared: Declaration, say: Callable[[str], None]) -> None:
        self._session, self._last, self._say = session, declared.updates, say
        split_after = declared.split_after or 0
        by_phase = [declared.updates, split_after, declared.updates - split_after]
        self._coming = by_phase[:1] if session.quick else by_phase[PHASES.index(session.phase) :]
        self._done, self._startup = 0, 0.0
        if session.phase == "continuous":
            say(
                f"{COST}{sum(self._coming)} updates" + ("" if session.quick else f" ({' + '.join(map(str, by_phase))})")
            )

    def tell(self, update: int, seconds: float) -> None:
        """`seconds` are those of this phase's updates so far."""
        self._done += 1
        self._startup = self._startup or max(0.0, time.time() - self._session.launched - seconds)
        replays = self._session.snapshots is not None
        updates = max(0, sum(self._coming) - self._done) + replays * _REPLAY_UPDATES
        left = updates * seconds / self._done + (len(self._coming) - 1 + replays) * self._startup
        about = f"{math.ceil(left / 60)} min" if left > 90 else f"{max(5, 5 * math.ceil(left / 5))} s"
        self._say(f"update {update} of {self._last}; the check has about {about} left")
