"""Rewards that go wrong once an update is on record, so that there is evidence to keep."""

from rlqual.evidence import read_run
from rlqual.receipts import verify
from tests.support.runs import shared_key

_REWARD = """\
import os, pathlib, signal, subprocess, sys, time
from rlqual.rewards.builtin import letter_share

here = pathlib.Path(__file__).parent
calls = 0

def rank():
    return sys.modules["torch"].distributed.get_rank()

def score(completions, **fields):
    global calls
    calls += 1
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    rewards = [letter_share(text) for text in texts]
    if calls == 2 and not (here / "mended").exists():
        {mishap}
    return rewards
"""
DIE = "os.kill(os.getpid(), signal.SIGKILL)"
# Starts a process of its own, tells the test, and waits.
STALL = "subprocess.Popen(['sleep', '600']); (here / 'stalled').write_text(str(os.getpid())); time.sleep(600)"


def reward_that(mishap, folder):
    """An override for a reward that runs the line `mishap` at its second call in a process."""
    (folder / "mishap.py").write_text(_REWARD.format(mishap=mishap))
    return f"reward={folder / 'mishap.py'}:score"


def assert_signed_inconclusive(path, cause, phase="continuous"):
    """The receipt is sound but for its verdict, names the cause, and covers the first update."""
    verification = verify(path, [shared_key().public_path])
    assert verification.predicate["verdict"] == "inconclusive", verification.predicate["first_failure"]
    assert ["inconclusive" in problem for problem in verification.problems] == [True]
    assert cause in " ".join(verification.predicate["broke_off"])
    arm = read_run(path).arms[0]
    assert getattr(arm, phase).outcome.status == "broken"
    assert arm.continuous.steps[0].index == 1
