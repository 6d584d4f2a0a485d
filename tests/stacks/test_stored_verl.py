"""Today's gates and readers, on what real verl jobs left."""

import json

import pytest

from rlqual.evidence.layout import RunFolder
from rlqual.pipelines.audit import audit
from tests.check.support import Checked
from tests.stacks.verl_jobs import FAULTS
from tests.support.cli import rlqual
from tests.support.stored import unpacked


def judged(name):
    folder = unpacked("verl") / name
    return Checked(folder, audit(RunFolder(folder)))


def test_a_healthy_job_qualifies():
    judged("plain").assert_healthy()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_rejected_at_its_gate(name):
    checked, job = judged(name), FAULTS[name]
    checked.assert_rejected(job.gate, job.cause)
    assert checked.judgement.failures[0].gate == job.gate


def test_its_dumps_are_grouped_as_it_sampled():
    done = rlqual("audit", unpacked("verl") / "files/dumps", "--json")
    (gate,) = (gate for gate in json.loads(done.stdout)["gates"] if gate["status"] == "pass")
    assert (done.returncode, gate["gate"], gate["measured"]["groups"]) == (3, "mixed-reward-groups", 16)


def test_its_log_gives_the_whole_configuration_and_every_step(tmp_path):
    log, other = unpacked("verl") / "files/verl.log", tmp_path / "other.log"
    other.write_text(log.read_text().replace("'temperature': 0.8", "'temperature': 0.7", 1))
    compared = json.loads(rlqual("compare", log, other, "--json").stdout)
    assert (compared["confounding_keys"], compared["unknown_keys"]) == (["actor_rollout_ref.rollout.temperature"], [])
    launch = compared["launches"][0]
    assert (launch["damage"], [step["step"] for step in launch["steps"]]) == ([], [1, 2, 3, 4])
    assert launch["meanings"].items() >= {"prompts_per_step": 4, "samples_per_prompt": 4, "learning_rate": 1e-3}.items()
