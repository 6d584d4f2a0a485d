"""Jobs on two hosts that share a folder, and commands of which the check reaches only a part, or nothing."""

import sys
from pathlib import Path

import pytest

from rlqual.capture.session import Options
from tests.check.support import check_in, write_script
from tests.support.processes import loopback_only

TWO_HOSTS = ["sh", Path(__file__).with_name("two_hosts.sh"), Path(sys.executable).with_name("torchrun")]


@pytest.mark.long
def test_torchrun_on_two_hosts_qualifies(tmp_path):
    write_script(tmp_path)
    checked = check_in(tmp_path, loopback_only(*TWO_HOSTS))
    checked.assert_healthy()
    first, second = (worker.start.process.host for worker in checked.arm.resume.workers)
    assert first != second == "second"


@pytest.mark.long
def test_a_rank_that_the_hooks_do_not_reach_is_named_and_trains_nothing(tmp_path):
    write_script(tmp_path, save_steps=1)
    command = loopback_only(*TWO_HOSTS, "env", "-u", "PYTHONPATH", "-u", "RLQUAL_SESSION")
    checked = check_in(tmp_path, command, Options(join_seconds=60))
    assert checked.verdict == "inconclusive"
    assert "rank 1 of 2 did not report within 60 s" in checked.broke_off
    assert not list(tmp_path.glob("output/checkpoint-*"))


def test_a_command_that_starts_no_python_here_is_stopped(tmp_path):
    checked = check_in(tmp_path, ["sh", "-c", "sleep 60; touch trained"], Options(join_seconds=1))
    assert "no Python of the command reported within 1 s" in checked.broke_off
    assert not (tmp_path / "trained").exists()


def test_a_ray_job_is_not_submitted(tmp_path):
    submit = "from ray.job_submission import JobSubmissionClient as Client; Client.submit_job(None, entrypoint='true')"
    assert "Check its entrypoint itself" in check_in(tmp_path, [sys.executable, "-c", submit]).broke_off
