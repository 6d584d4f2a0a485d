import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.evidence import read_run
from tests.support.driver import start
from tests.support.processes import driving
from tests.support.runs import ONE_ARM, run_tiny, shared_key, shared_run, small


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def final_weights(path):
    return read_run(path).arms[0].resume.workers[0].done.state.weights


SEVERAL_ACTORS = ["workers.count=2", "sampling.lag=1", "workers={count: 2, sharding: fsdp2}"]


@pytest.mark.parametrize(
    "override", ["workers.count=1", *(pytest.param(each, marks=pytest.mark.long) for each in SEVERAL_ACTORS)]
)
def test_tiny_qualifies_on_ray_as_it_does_in_forks(tmp_path, override):
    out = tmp_path / "run"
    overrides = [*small(), "training.replay=true", override]
    with driving("ray", out, *overrides, env={**os.environ, "HF_HUB_OFFLINE": "1"}) as driver:
        status, printed = driver.finish()
        assert driver.survivors() == []
    assert (status, printed["verdict"], printed["run_dir"]) == (0, "qualified", str(out)), driver.stderr
    assert "grpo resume: finished in" in driver.stderr
    assert "\x1b" not in driver.stderr
    assert json.loads(invoke("audit", out, "--json").stdout) == printed
    recipe = ["--recipe", "tiny", *(f"--set={each}" for each in overrides)]
    verified = invoke("verify", out, "--key", shared_key().public_path, *recipe)
    assert verified.exit_code == 0, verified.output
    phases = read_run(out).arms[0].phases
    assert len({worker.start.process.pid for phase in phases for worker in phase.workers}) == 3 * len(phases[0].workers)
    assert final_weights(out) == final_weights(run_tiny(tmp_path, *overrides)[0].path)


def test_a_first_run_on_a_terminal(tmp_path):
    """It makes a key and a folder, and says where both are."""
    screen, terminal = pty.openpty()
    environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path), "TERM": "xterm", "COLUMNS": "200"}
    words = ["run", "tiny", *(f"--set={override}" for override in (*small(), "optimizer.lr=0"))]
    process = start(words, os.ttyname(terminal), os.ttyname(terminal), tmp_path, environment)
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        shown = file.read(1)  # so the driver has the terminal, and is the last to close it
        os.close(terminal)
        while chunk := file.read(4096):
            shown += chunk
    assert process.wait() == 1, shown.decode()
    (folder,) = (tmp_path / "runs").iterdir()
    for expected in (str(tmp_path / "rlqual/rlqual.key"), folder.name, "adam-state-change", "\x1b[2K"):
        assert expected in shown.decode()
    assert invoke("audit", folder).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "tiny", "--set", "optimizer.lrr=1"], "Did you mean `lr`"),
        (["run", "tiny", "--set", "reward=broken.py:f"], "SyntaxError"),
        (["run", "tiny", "--key", "broken.py"], "broken.py"),
        (["run", "tiny", "--out", "."], "not empty"),
    ],
)
def test_bad_input_is_refused_before_torch_is_imported(tmp_path, arguments, message):
    (tmp_path / "broken.py").write_text("def f(:")
    command = [sys.executable, "-X", "importtime", "-m", "rlqual", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.rpartition("rlqual: ")[2]
    assert "Traceback" not in done.stderr
    assert " torch\n" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["broken.py"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_refused(tmp_path):
    with driving("ray", tmp_path / "run", "workers.device=cuda") as driver:
        assert driver.finish() == (2, None)
        assert driver.survivors() == []
    assert "finds no GPU" in driver.stderr
    assert not driver.out.exists()


@pytest.mark.long
def test_a_plan_trains_nothing_and_foretells_the_checkpoint(tmp_path):
    arguments = ["run", "tiny", "--plan", "--out", tmp_path / "run", "--set", ONE_ARM]
    plan = json.loads(invoke(*arguments, "--json").stdout)["arms"]["grpo"]
    assert "update 3 in new processes" in invoke(*arguments, "--set", "workers.device=cuda").stdout
    assert list(tmp_path.iterdir()) == []
    folder, _ = shared_run(ONE_ARM)
    assert plan["digests"]["weight_files"] == read_run(folder.path).arms[0].plan.inputs.hashes["weight_files"]
    written = sum(path.stat().st_size for path in folder.checkpoints("grpo").rglob("*") if path.is_file())
    assert plan["checkpoint_bytes"] == pytest.approx(written, rel=0.1)
