"""Before ranks tell each other anything, each shows in the shared folder that the check has reached it."""

import time
from pathlib import Path

from rlqual.capture.session import Session, give_up
from rlqual.tensors.ranks import rank_and_world_size

_POLL_SECONDS = 0.05
_NAMED = 8


def call_the_roll(session: Session) -> None:
    """A rank without the hooks would answer none of our collectives. It waits in one of its own until we leave."""
    rank, world_size = rank_and_world_size()
    folder, limit = Path(session.scratch, "ranks"), session.options.join_seconds
    folder.mkdir(exist_ok=True)
    (folder / str(rank)).touch()
    deadline = time.monotonic() + limit
    while absent := sorted(set(range(world_size)) - {int(file.name) for file in folder.iterdir()}):
        if time.monotonic() > deadline:
            named = ", ".join(map(str, absent[:_NAMED])) + (
                f" and {len(absent) - _NAMED} more" * (len(absent) > _NAMED)
            )
            give_up(
                f"rank {named} of {world_size} did not report within {limit:g} s (--join-seconds). Every host needs "
                "the run folder and rlqual's own under the same paths, and the launcher must pass on PYTHONPATH and "
                "RLQUAL_SESSION."
            )
        time.sleep(_POLL_SECONDS)
