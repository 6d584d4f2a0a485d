"""rlqual installed away from its checkout, beside the dependencies that the tests themselves run on."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.check.support import OFFLINE, write_script
from tests.support.processes import loopback_only

pytestmark = pytest.mark.long

CHECKOUT = Path(__file__).parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "HF_HUB_OFFLINE")}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path):
    """The bin folder of a new environment."""
    source, home = tmp_path / "source", tmp_path / "venv"
    left_out = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(CHECKOUT, source, symlinks=True, ignore=left_out)
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--wheel", cwd=source)
        (target,) = (source / "dist").iterdir()
    else:
        for step in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create(home, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", target, cwd=tmp_path)
    # A folder that a .pth file names lends its packages, and not its own .pth files: the editable rlqual stays out.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)
    return home / "bin"


def test_the_readmes_check_qualifies_a_script(installed, tmp_path):
    write_script(tmp_path)
    environment = [f"{name}={value}" for name, value in OFFLINE.items()]
    check = [installed / "rlqual", "check", "--out", "runs/mine", "--", installed / "python", "train.py"]
    run(*loopback_only("env", *environment, *check), cwd=tmp_path)
    assert json.loads((tmp_path / "runs/mine/gates.json").read_text())["verdict"] == "qualified"
    assert (tmp_path / "runs/mine/report.html").is_file()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_tiny_runs_beside_a_users_packages_and_contacts_loopback_only(installed, tmp_path):
    project, trace = tmp_path / "project", tmp_path / "trace"
    for package in ("pipelines", "gates", "packets", "receipts"):
        (project / package).mkdir(parents=True)
        (project / package / "__init__.py").write_text("raise ImportError('the user\\'s own package')")
    found = run(installed / "python", "-c", "import rlqual.gates; print(rlqual.gates.__file__)", cwd=project)
    assert found.startswith(str(installed.parent))

    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg,bind", "-o", trace]
    command = [installed / "rlqual", "run", "tiny", "--json", "--set", "arms.grpo.workers.count=2"]
    assert json.loads(run(*loopback_only(*strace, *command), cwd=project))["verdict"] == "qualified"
    calls = trace.read_text(errors="replace")
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls
