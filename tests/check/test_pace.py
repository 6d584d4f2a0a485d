import time
from types import SimpleNamespace

import pytest

from rlqual.capture.pace import Pace


@pytest.mark.parametrize(
    ("phase", "quick", "told"),
    [
        ("continuous", False, ["cost: 8 updates (4 + 3 + 1)", "update 1 of 4; the check has about 8 min left"]),
        ("continuous", True, ["cost: 4 updates", "update 1 of 4; the check has about 3 min left"]),
        ("split", False, ["update 1 of 4; the check has about 4 min left"]),
        ("resume", False, ["update 1 of 4; the check has about 5 s left"]),
    ],
)
def test_the_time_left_counts_the_updates_and_launches_to_come(phase, quick, told):
    said = []
    session = SimpleNamespace(phase=phase, quick=quick, launched=time.time() - 55 - 35, snapshots=None)
    Pace(session, SimpleNamespace(updates=4, split_after=3), said.append).tell(1, 55)
    assert said == told
