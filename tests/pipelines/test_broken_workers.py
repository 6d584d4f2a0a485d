import json
import subprocess
from pathlib import Path

import psutil
import pytest

from rlqual.evidence import read_run
from rlqual.gates.result import Verdict
from rlqual.pipelines import stages
from rlqual.pipelines.qualify import conduct, qualify
from rlqual.receipts import RECEIPT, verify
from rlqual.recipe.loading import load_recipe
from rlqual.workers import RayLauncher
from tests.pipelines.mishaps import DIE, assert_signed_inconclusive, reward_that
from tests.support.processes import COMMANDS, driving, in_namespace, is_alive
from tests.support.runs import run_tiny, shared_key, shared_launcher, small


def carry_on(folder):
    return conduct(folder, lambda arm, phase, _: stages.run_phase(folder, arm, phase, shared_launcher()), shared_key())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        ("raise KeyError('judge')", "raised KeyError at line 16: 'judge'"),
        ("rewards.pop()", "wrong length: 7 rewards for 8"),
        ("time.sleep(600)", "timed out"),
        ("sys.exit(0)", "raised SystemExit"),
        ("os._exit(0)", "worker 0 died: its process exited with status 0"),
        (DIE, "worker 0 died: its process was killed by SIGKILL"),
    ],
)
def test_a_worker_that_breaks_is_named(tmp_path, mishap, cause):
    folder, _ = run_tiny(tmp_path, *small(), reward_that(mishap, tmp_path), "scoring.timeout_seconds=2")
    assert_signed_inconclusive(folder.path, cause)
    assert [phase.outcome.status for phase in read_run(folder.path).arms[0].phases] == ["broken", "skipped", "skipped"]


@pytest.mark.parametrize(("mishap", "cause"), [(DIE, "worker 1 died"), ("1 / 0", "worker 1: reward")])
def test_of_two_workers_the_one_that_broke_is_named_and_both_end(tmp_path, mishap, cause):
    folder, _ = run_tiny(tmp_path, *small(), "workers.count=2", reward_that(f"rank() == 1 and {mishap}", tmp_path))
    assert_signed_inconclusive(folder.path, cause)
    workers = read_run(folder.path).arms[0].continuous.workers
    assert [psutil.pid_exists(worker.start.process.pid) for worker in workers] == [False, False]


@pytest.mark.long
def test_a_worker_that_hangs_is_stopped_at_the_phases_limit(tmp_path):
    freeze = "(here / 'pid').write_text(str(os.getpid())); os.kill(os.getpid(), signal.SIGSTOP)"
    limit = "workers.timeout_seconds=6"
    with driving("fork", tmp_path / "run", *small(), reward_that(freeze, tmp_path), limit) as driver:
        assert driver.finish()[0] == 3
        pid = int((tmp_path / "pid").read_text())
        assert not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid))
    assert_signed_inconclusive(driver.out, "workers.timeout_seconds = 6. Its last progress was: update 1")


def test_a_phase_without_progress_is_ended_with_its_stack(tmp_path):
    run_tiny(tmp_path, *small(), reward_that(DIE, tmp_path))  # or the fork server's imports would count
    folder, _ = run_tiny(tmp_path, *small(), reward_that("time.sleep(600)", tmp_path), "workers.stall_seconds=4")
    assert_signed_inconclusive(
        folder.path, "no progress for workers.stall_seconds = 4. Its last progress was: update 1"
    )
    assert_signed_inconclusive(folder.path, "It hung in mishap.py, line 16, in score.")
    assert 'mishap.py", line 16 in score' in (folder.phase("grpo", "continuous") / "workers.log").read_text()


@pytest.mark.long
def test_a_killed_ray_actor_is_named_and_leaves_nothing(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    recipe = load_recipe("tiny", [*small(), reward_that(DIE, tmp_path)])
    with RayLauncher() as launcher:  # without the recipe, it starts no actor ahead
        folder, _ = qualify(recipe, tmp_path / "run", launcher=launcher, key=shared_key())
        started = set(psutil.Process().children(recursive=True)) - before
    assert_signed_inconclusive(folder.path, "worker 0 died: its process was killed or crashed")
    assert started
    assert not list(filter(is_alive, started))


def test_what_a_dead_worker_started_ends_too(tmp_path):
    mishap = f"(here / 'pid').write_text(str(subprocess.Popen(['sleep', '600']).pid)); {DIE}"
    run_tiny(tmp_path, *small(), reward_that(mishap, tmp_path))
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid))


def test_a_broken_arm_does_not_stop_the_next(tmp_path):
    folder, judgement = run_tiny(tmp_path, *small(), "arms={a: {}, b: {}}", "arms.a." + reward_that(DIE, tmp_path))
    assert judgement.verdict is Verdict.INCONCLUSIVE
    assert all(phase.finished for phase in read_run(folder.path).arms[1].phases)


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"damaged!!"])
def test_a_corrupt_checkpoint(tmp_path, damage):
    folder = stages.prepare(load_recipe("tiny", small()), tmp_path / "run")
    for phase in ("continuous", "split"):
        stages.run_phase(folder, "grpo", phase, shared_launcher())
    largest = max(filter(Path.is_file, folder.checkpoints("grpo").rglob("*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(damage(largest.read_bytes()))
    carry_on(folder)
    assert_signed_inconclusive(folder.path, largest.name, phase="resume")


def test_a_retry_reuses_finished_phases_and_overwrites_nothing(tmp_path):
    (tmp_path / "mended").touch()
    folder = stages.prepare(load_recipe("tiny", [*small(), reward_that(DIE, tmp_path)]), tmp_path / "run")
    stages.run_phase(folder, "grpo", "continuous", shared_launcher())
    (tmp_path / "mended").unlink()
    assert carry_on(folder).verdict is Verdict.INCONCLUSIVE
    finished, broken = (contents(folder.phase("grpo", phase)) for phase in ("continuous", "split"))
    first_receipt = (folder.path / RECEIPT).read_bytes()

    (tmp_path / "mended").touch()
    assert carry_on(folder).verdict is Verdict.QUALIFIED
    assert contents(folder.phase("grpo", "continuous")) == finished
    assert contents(folder.path / "attempts/grpo/split-1") == broken
    assert (folder.path / "attempts/receipt-1" / RECEIPT).read_bytes() == first_receipt
    assert verify(folder.path, [shared_key().public_path]).accepted

    everything = contents(folder.path)
    carry_on(folder)
    assert contents(folder.path) == everything


def test_secrets_reach_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct horse battery")
    ours = ["RLQUAL_KEY_PASSPHRASE", "RLQUAL_UI_TOKEN", "RLQUAL_WEBHOOK_URL"]
    for name in ours:
        monkeypatch.setenv(name, "for the driver alone")
    mishap = f"print('calling with', os.environ['JUDGE_API_KEY'], any(name in os.environ for name in {ours}))"
    mishap += "; raise OSError(os.environ['JUDGE_API_KEY'])"
    folder, _ = run_tiny(tmp_path, *small(), reward_that(mishap, tmp_path))
    assert_signed_inconclusive(folder.path, "OSError at line 16: [redacted]")
    assert "calling with [redacted] False" in (folder.phase("grpo", "continuous") / "workers.log").read_text()
    assert [path for path, content in contents(folder.path).items() if b"horse battery" in content] == []


@pytest.mark.long
def test_a_full_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    fill = "subprocess.run(['dd', 'if=/dev/zero', f'of={here}/disk/filler', 'bs=4k'], capture_output=True)"
    run = [*COMMANDS["fork"], "run", "tiny", "--json", "--out", disk / "run", "--key", shared_key().path]
    run += [f"--set={override}" for override in (*small(), "arms={a: {}, b: {}}")]
    copy_out = ["sh", "-c", f'"$@"; status=$?; cp -r {disk}/run {tmp_path}; exit $status', "sh"]
    command = in_namespace(
        "mount", f"mount -t tmpfs -o size=24m none {disk}", *copy_out, *run, "--set", reward_that(fill, tmp_path)
    )
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 3, done.stderr
    assert json.loads(done.stdout)["verdict"] == "inconclusive"
    assert_signed_inconclusive(tmp_path / "run", "the disk is full")
    assert (tmp_path / "run/report.html").is_file()
    assert {phase.outcome.status for phase in read_run(tmp_path / "run").arms[1].phases} == {"skipped"}
