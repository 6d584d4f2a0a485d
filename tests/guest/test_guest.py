"""Jobs in a real environment of Python 3.10 and the oldest packages, with no rlqual. `make test-guest` builds it."""

import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest

from rlqual import receipts
from rlqual.capture.session import Options
from rlqual.evidence.records import Waivers
from tests.check.support import OFFLINE, check_in, run_plainly
from tests.replay.support import LOOP
from tests.support.cli import rlqual
from tests.support.runs import shared_key

pytestmark = pytest.mark.guest

ROOT = Path(__file__).parents[2]
OLDEST = dict(re.findall(r"(\w+)==(\S+)", Path(__file__).with_name("oldest.txt").read_text()))


@pytest.fixture
def python(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return os.environ["RLQUAL_GUEST_PYTHON"]


def test_the_environment_has_nothing_of_ours_and_the_docs_name_its_versions(tmp_path, python):
    names = "rlqual", "ray", "dagster", "pydantic", "platformdirs", "rich"
    found = f"import importlib.util as u; print([name for name in {names} if u.find_spec(name)])"
    assert run_plainly(tmp_path, [python, "-c", found]).stdout == "[]\n"
    manual = " ".join((ROOT / "docs/check.md").read_text().lower().split())
    assert all(f"{name} {version.removesuffix('.0')}" in manual for name, version in OLDEST.items())


def test_every_module_of_the_guest_is_python_3_10(tmp_path, python):
    ours = ("adapters", "capture", "evidence", "guard", "recorder", "redaction", "reference", "replay", "tensors")
    run_plainly(
        tmp_path,
        [python, "-X", f"pycache_prefix={tmp_path}", "-m", "compileall", *(ROOT / "rlqual" / name for name in ours)],
    )
    assert list(tmp_path.rglob("observer.cpython-310.pyc"))


def test_a_job_qualifies_and_the_receipt_states_its_versions(tmp_path, python):
    command, key = [python, LOOP, "-", "exports", "unseeded"], shared_key()
    with mock.patch.dict(os.environ, OFFLINE):
        done = rlqual("check", "--json", "--out", "run", "--key", key.path, "--", *command, cwd=tmp_path)
        verified = rlqual("verify", "run", "--strict", "--key", key.public_path, "--", *command, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["waived"], verified.returncode) == (0, [], 0), done.stdout
    predicate = receipts.verify(tmp_path / "run", [key.public_path]).predicate
    for packages in (predicate["packages"], predicate["phases"]["script"]["continuous"]["replay"]["packages"]):
        assert packages["python"].startswith("3.10.")
        assert packages.items() >= OLDEST.items()
        assert "ray" not in packages


def test_behind_bash_env_and_torchrun_a_patched_module_is_named(tmp_path, python):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = f"{Path(python).with_name('torchrun')} --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    (tmp_path / "job.sh").write_text(f"env SEED=1 {torchrun} {LOOP} - patched-rms-norm\n")
    checked = check_in(tmp_path, ["bash", "job.sh"], Options(updates=3), waivers=Waivers(quick=True))
    checked.assert_rejected("logprob-agreement", "LlamaRMSNorm.forward is `without_the_square_root`")
    assert checked.having("fail") == {"logprob-agreement", "gradient-replay"}
    assert len(checked.arm.continuous.workers) == 2


def test_the_guest_alone_runs_a_recorder_loop_for_real_and_gives_way_in_a_check(tmp_path, python, monkeypatch):
    for name in ("guest", "rlqual"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, symlinks=True)
    installed = tmp_path / "installed"
    run_plainly(tmp_path, [python, "-m", "pip", "install", "--target", installed, tmp_path / "clone/guest"])
    assert sorted(path.name.partition("-")[0] for path in installed.iterdir()) == ["rlqual", "rlqual_guest"]
    monkeypatch.setenv("PYTHONPATH", str(installed))
    command = [python, str(ROOT / "examples/plain_loop.py")]
    assert "update 30: mean reward" in run_plainly(tmp_path, command).stdout
    checked = check_in(tmp_path, command)
    checked.assert_healthy()
    assert checked.arm.continuous.workers[0].start.python == python != sys.executable
