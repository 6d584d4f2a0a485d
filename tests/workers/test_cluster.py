import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rlqual.errors import RlqualError
from rlqual.evidence.declaration import Declaration
from rlqual.recipe.schema import Arm
from rlqual.trainer.job import Job
from rlqual.workers import bundle
from tests.support.processes import COMMANDS, loopback_only
from tests.support.runs import ONE_ARM, shared_key

REWARD = """\
import os, pathlib, rlqual

def score(solution_str):
    if node := os.environ.get("NODE_NAME"):
        with open({log!r}, "a") as log:
            print(os.getpid(), node, rlqual.__file__, file=log)
    return len(set(solution_str))
"""


def rlqual_run(out, *overrides):
    command = [*COMMANDS["ray"], "run", "tiny", "--json", "--out", str(out), "--key", str(shared_key().path)]
    return [*command, *(f"--set={override}" for override in (ONE_ARM, *overrides))]


def on_two_nodes(*commands):
    script = Path(__file__).with_name("two_nodes.py")
    done = subprocess.run(loopback_only(sys.executable, script, json.dumps(commands)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2])
def test_tiny_qualifies_on_two_nodes_with_shipped_code(tmp_path, count):
    log = tmp_path / "calls.log"
    (tmp_path / "score.py").write_text(REWARD.format(log=str(log)))
    (ended,) = on_two_nodes(rlqual_run(tmp_path / "run", f"reward={tmp_path}/score.py:score", f"workers.count={count}"))
    assert ended["status"] == 0, ended
    workers = [line.split() for line in dict.fromkeys(log.read_text().splitlines())]
    assert len(workers) == 3 * count
    assert all("runtime_resources" in source for _, _, source in workers)
    # The last two are split and resume, or the two workers of resume.
    assert {node for _, node, _ in workers[-2:]} == {"first", "second"}


@pytest.mark.long
def test_a_cluster_without_room_is_an_error_after_the_wait(tmp_path):
    too_many, no_gpu = on_two_nodes(
        *(
            rlqual_run(tmp_path / "run", want, "workers.wait_seconds=2")
            for want in ("workers.count=3", "workers.device=cuda")
        )
    )
    assert (too_many["status"], no_gpu["status"]) == (2, 2)
    assert "no room for 3 worker(s) with 1 CPU each within workers.wait_seconds = 2" in too_many["stderr"]
    assert "0 of 0 GPU" in no_gpu["stderr"]
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_an_address_where_nothing_listens(tmp_path):
    command = rlqual_run(tmp_path / "run", "workers={address: '127.0.0.1:6379', wait_seconds: 2}")
    done = subprocess.run(loopback_only(*command), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "could not join a Ray cluster at 127.0.0.1:6379" in done.stderr


def test_a_node_takes_the_shipped_reward_unless_it_sees_the_same_file(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("score.py", "helper.py", "secrets.env"):
        (project / name).write_text(f"# {name}")
    job = Job(Arm(reward=f"{project}/score.py:f"), "split", tmp_path, tmp_path, tmp_path, tmp_path, Declaration(3, 2))
    monkeypatch.chdir(bundle.pack(tmp_path / "code", [job.arm.reward, "math"]))
    assert Path("rlqual/gates/__init__.py").is_file()
    assert bundle.arrive(job, "node") == job

    (project / "score.py").write_text("# an older copy")
    shipped = Path(bundle.arrive(job, "node").arm.reward.removesuffix(":f"))
    assert shipped.read_text() == "# score.py"
    assert sorted(path.name for path in shipped.parent.iterdir()) == ["helper.py", "score.py"]
    with pytest.raises(RlqualError, match="every node mounts"):
        bundle.arrive(replace(job, packet_folder=tmp_path / "unshared"), "node")
