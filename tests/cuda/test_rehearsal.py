"""`make test-cuda DEVICE=cpu`, in an environment that has what a bare GPU host has, and no more."""

import json
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rlqual.gates.table import GATE_NAMES

CHECKOUT = Path(__file__).parents[2]
ON_THE_HOST = ["torch", "transformers", "accelerate", "safetensors", "numpy", "pyyaml", "jinja2", "pytest"]
LACKING = ["ray", "dagster", "trl", "peft", "securesystemslib", "pydantic", "rlqual"]


def with_requirements(names):
    found = {}
    while names:
        package = metadata.distribution(names.pop())
        if found.setdefault(package.name, package) is package:
            needs = map(Requirement, package.requires or [])
            needed = {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})}
            names += needed - {*LACKING}
    return found.values()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("host")
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/*/site-packages")
    for package in with_requirements([*ON_THE_HOST]):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return home / "bin" / "python"


def make(python, out, *words):
    command = ["make", "--silent", "test-cuda", f"PYTHON={python}", f"OUT={out}", "ARGS=", *words]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


@pytest.mark.guest
def test_the_host_lacks_what_it_should(python, tmp_path):
    code = f"from importlib.util import find_spec; print([name for name in {LACKING} if find_spec(name)])"
    assert subprocess.check_output([python, "-I", "-c", code], cwd=tmp_path, text=True) == "[]\n"


def rehearsed(python, out, only):
    """The trials, which have all passed."""
    done = make(python, out, "DEVICE=cpu", f"ARGS=--only {only}")
    report = json.loads((out / "cuda.json").read_text())
    trials = report["trials"]
    assert {name: trial for name, trial in trials.items() if not trial["passed"]} == {}, done.stderr
    assert (done.returncode, report["passed"]) == (0, True)
    for name, trial in trials.items():
        if name.startswith("noise/"):
            assert trial["dropout_active"] == name.endswith("/dropout")
            assert (trial["gates"]["gradient-replay"]["measured"]["noise"] > 1e-3) == ("bfloat16" in name)
    return trials


@pytest.mark.guest
def test_a_trial_of_each_kind_passes(python, tmp_path):
    trials = rehearsed(python, tmp_path, "qualify/grpo/float32 noise/moe/bfloat16/dropout fault/input-audit timed-")
    assert len(trials) == 5
    assert trials["timed-check"]["phases"]["resume"]["peak_memory_bytes"] > 0
    assert trials["timed-launch"]["peak_memory_bytes"] > 0


@pytest.mark.long
def test_every_trial_that_runs_side_by_side_passes(python, tmp_path):
    trials = rehearsed(python, tmp_path, "trainer-tests qualify/ noise/ fault/")
    assert {f"fault/{gate}" for gate in GATE_NAMES} < trials.keys()
    assert sum(name.startswith("noise/") for name in trials) == 8


@pytest.mark.long
def test_it_goes_on_after_a_failure(python, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")  # which breaks the first trial alone
    done = make(python, tmp_path, "DEVICE=cpu", "ARGS=--only in")
    passed = {
        name: trial["passed"] for name, trial in json.loads((tmp_path / "cuda.json").read_text())["trials"].items()
    }
    assert done.returncode != 0
    assert passed == {"trainer-tests": False, "fault/finite-gradients": True, "fault/input-audit": True}
