import json
import subprocess
import sys

import pytest

from rlqual.compare.as_text import markdown, terminal
from rlqual.compare.comparison import Options, compare_logs
from rlqual.receipts import generate_keys, verify
from tests.compare import logs
from tests.compare.logs import ARMS, save

B, M, O = (ARMS / f"{name}.log" for name in "BMO")  # noqa: E741
INTENDED = ["--intended", "trainer.algorithm.edit_credit_mode"]


def compare(*arguments, python=()):
    command = [sys.executable, *python, "-m", "rlqual", "compare", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([B, O], 0),
        ([B, M, *INTENDED, "--fail-on-confound"], 0),
        ([B, O, *INTENDED, "--fail-on-confound"], 1),
        ([B, B, "--fail-on-confound"], 3),
    ],
)
def test_exit_status(arguments, status):
    done = compare(*arguments, "--json")
    assert (done.returncode, done.stderr) == (status, "")
    assert json.loads(done.stdout)["launches"][0]["config"]["trainer.train_batch_size"] == 16


@pytest.mark.parametrize("path", ["missing.log", ARMS.parent])
def test_bad_input_gets_one_line(path):
    done = compare(B, path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert str(path) in done.stderr


def test_nothing_heavy_is_imported():
    done = compare(B, M, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rlqual.launchlogs" in imported
    assert not imported & {"torch", "numpy", "ray", "dagster", "securesystemslib"}
    assert '"broadcast"  B.log:21' in done.stdout


def test_a_logs_text_stays_text(tmp_path):
    value = "\x1b[2J\u202e<b>[a](b) | *c*\nConclusion"
    other = logs.verl(logs.changed(logs.VERL, {"data.seed": value}), pid=5)
    comparison = compare_logs([save(tmp_path, logs.verl()), save(tmp_path, other, "b\n.log")], Options())
    assert r'"\u001b[2J\u202e<b>[a](b) | *c*\nConclusion"  b\n.log:' in terminal(comparison)
    assert r"&lt;b\>\[a\](b) \| \*c\*" in markdown(comparison)


def test_files_of_one_name_are_told_apart(tmp_path):
    for name in "xy":
        (tmp_path / name).mkdir()
    found = logs.report([save(tmp_path / name, logs.verl()) for name in "xy"])
    assert [launch["id"] for launch in found["launches"]] == ["x/run.log#1", "y/run.log#1"]


def test_a_signed_comparison_is_bound_to_its_logs(tmp_path):
    key, out = generate_keys(tmp_path / "keys"), tmp_path / "out"
    done = compare(B, O, "--out", out, "--key", key.path, "--json")
    assert (out / "comparison.json").read_text() == done.stdout
    receipt = verify(out, [key.public_path], kind="comparison")
    assert (receipt.accepted, receipt.kind, receipt.predicate["verdict"]) == (True, "comparison", "confounded")
    expected = {
        launch["log"]: launch["sha256"] for launch in json.loads((ARMS / "expected.json").read_text())["launches"]
    }
    assert [log["sha256"] for log in receipt.predicate["logs"]] == [expected["B.log"], expected["O.log"]]
    assert compare(B, M, "--out", out, "--key", key.path).returncode == 2
    (out / "comparison.md").write_text("All is well.")
    assert not verify(out, [key.public_path], kind="comparison").accepted


@pytest.mark.parametrize(("other", "passed"), [(M, True), (O, False)])
def test_the_asset_reports_and_checks(tmp_path, other, passed):
    import dagster as dg

    from rlqual.pipelines.comparison_asset import comparison_asset

    key = generate_keys(tmp_path / "keys")
    config = {"logs": [str(B), str(other)], "intended": INTENDED[1:], "out": str(tmp_path), "key": str(key.path)}
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        run_config = {"ops": {"comparison": {"config": config}}}
        result = dg.materialize([comparison_asset()], run_config=run_config, instance=instance)
    assert [check.passed for check in result.get_asset_check_evaluations()] == [passed]
    assert verify(tmp_path / result.run_id, [key.public_path], kind="comparison").accepted
