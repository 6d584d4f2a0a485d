import os
import random
import signal
import time

import psutil
import pytest

from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.gates.result import Verdict
from rlqual.pipelines.audit import audit_saved
from rlqual.receipts import RECEIPT, verify
from tests.pipelines.mishaps import STALL, assert_signed_inconclusive, reward_that
from tests.support.processes import driving
from tests.support.runs import shared_key, small

long = pytest.mark.long


@pytest.fixture
def stalled(request, tmp_path):
    """A driver whose worker is stuck in its second rollout."""
    with driving(request.param, tmp_path / "run", *small(), reward_that(STALL, tmp_path)) as driver:
        sign = tmp_path / "stalled"
        driver.wait_until(lambda: sign.exists() and sign.read_text())
        driver.worker = psutil.Process(int(sign.read_text()))
        assert driver.worker in driver.family()
        yield driver


def assert_ends_signed(driver, cause):
    status, printed = driver.finish(seconds=60)
    assert (status, printed["verdict"]) == (3, "inconclusive")
    assert driver.survivors() == []
    assert "Traceback" not in driver.stderr
    assert_signed_inconclusive(driver.out, cause)


@pytest.mark.parametrize(
    ("stalled", "number"),
    [
        ("fork", signal.SIGINT),
        pytest.param("ray", signal.SIGINT, marks=long),
        pytest.param("fork", signal.SIGTERM, marks=long),
        pytest.param("ray", signal.SIGTERM, marks=long),
        pytest.param("fork", signal.SIGHUP, marks=long),
    ],
    indirect=["stalled"],
)
def test_a_driver_that_is_asked_to_stop_signs_first(stalled, number):
    for _impatiently in range(3):
        os.killpg(stalled.process.pid, number)
        time.sleep(0.02)
    assert_ends_signed(stalled, number.name)


@long
@pytest.mark.parametrize("stalled", ["ray"], indirect=True)
def test_a_killed_actor(stalled):
    stalled.worker.kill()
    assert_ends_signed(stalled, "worker 0 died: its process was killed")


@pytest.mark.parametrize("stalled", ["fork", pytest.param("ray", marks=long)], indirect=True)
def test_a_killed_supervisor(stalled):
    (supervisor,) = psutil.Process(stalled.process.pid).children()
    supervisor.kill()
    assert_ends_signed(stalled, "supervisor was killed by SIGKILL")


@long
@pytest.mark.parametrize("stalled", ["ray"], indirect=True)
def test_a_killed_raylet(stalled):
    (raylet,) = (process for process in stalled.family() if process.name() == "raylet")
    raylet.kill()
    assert_ends_signed(stalled, "worker 0 died")


@pytest.mark.parametrize("stalled", ["fork", pytest.param("ray", marks=long)], indirect=True)
def test_a_killed_driver(stalled):
    folder = RunFolder(stalled.out)
    assert "is still running" in audit_saved(folder).broke_off[0]
    stalled.process.kill()
    stalled.process.wait()
    assert stalled.survivors(after_seconds=30) == []
    judgement = audit_saved(folder)
    assert judgement.verdict is Verdict.INCONCLUSIVE
    assert "died before the end" in judgement.broke_off[0]
    assert len(read_run(stalled.out).arms[0].continuous.steps) == 1
    assert not verify(stalled.out, [shared_key().public_path]).accepted


@pytest.mark.parametrize("launcher", ["fork", pytest.param("ray", marks=long)])
def test_two_runs_at_once(tmp_path, launcher):
    with driving(launcher, tmp_path / "a", *small()) as first, driving(launcher, tmp_path / "b", *small()) as second:
        assert (first.finish()[0], second.finish()[0]) == (0, 0), first.stderr + second.stderr
    a, b = (read_run(tmp_path / name).arms[0].resume.workers[0] for name in "ab")
    assert a.done.state.weights == b.done.state.weights


@long
@pytest.mark.parametrize("seed", range(5))
def test_no_kill_leaves_a_folder_that_passes_unless_it_had_finished(tmp_path, seed):
    with driving("fork", tmp_path / "whole", *small()) as driver:
        driver.wait_until(driver.out.exists)
        started = time.monotonic()
        driver.wait_until((driver.out / RECEIPT).exists)
        duration = time.monotonic() - started
    moments = random.Random(seed)
    unfinished = 0
    for attempt in range(10):
        with driving("fork", tmp_path / f"killed-{attempt}", *small()) as driver:
            driver.wait_until((driver.out / "run.json").exists)
            time.sleep(moments.uniform(0, 1.05 * duration))
            driver.family()
            driver.process.kill()
            driver.process.wait()
            assert driver.survivors(after_seconds=30) == []
        finished = (driver.out / RECEIPT).exists()
        assert verify(driver.out, [shared_key().public_path]).accepted == finished
        assert audit_saved(RunFolder(driver.out)).verdict is (Verdict.QUALIFIED if finished else Verdict.INCONCLUSIVE)
        unfinished += not finished
    assert unfinished
