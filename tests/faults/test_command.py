import dataclasses
import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.errors import InputError
from rlqual.faults.bench import Bench
from rlqual.faults.catalogue import RECIPES, catalogue
from rlqual.faults.trials import Finding, Trial, results
from rlqual.gates.result import Breakage
from rlqual.gates.table import GATE_NAMES
from tests.support.runs import shared_launcher
from tests.support.shallow import shallow_model


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def given(monkeypatch):
    """Runs the command on a trial that has been made already."""

    def run(tried, *flags):
        monkeypatch.setattr(Bench, "trial", lambda bench, entry: tried)
        return invoke("faults", "--only", tried.entry.id, *flags)

    return run


def test_a_fault_and_a_healthy_case_as_json(tmp_path, monkeypatch):
    monkeypatch.setattr("rlqual.workers.ForkLauncher", lambda: nullcontext(shared_launcher()))
    monkeypatch.setitem(RECIPES, "plain", {"model.name": shallow_model(), "training.prompts_per_update": 1})
    result = invoke(
        "faults", "--only", "ratio-always-one", "--only", "KL-detached", "--json", "--out", tmp_path / "out"
    )
    (fault,), (healthy,) = (json.loads(result.stdout)[name] for name in ("faults", "healthy"))
    assert result.exit_code == 0
    assert (fault["id"], fault["failed"], fault["twin"]["failed"]) == ("kl-detached", ["gradient-replay"], [])
    assert (healthy["id"], healthy["failed"]) == ("ratio-always-one", [])
    assert [invoke("audit", run["run_dir"]).exit_code for run in (fault, fault["twin"], healthy)] == [1, 0, 0]
    with pytest.raises(InputError, match="not empty"):
        invoke("faults", "--out", tmp_path / "out")


def test_without_trl_its_jobs_are_skipped_and_named(trial, given, monkeypatch):
    tried = trial("flat-groups-skipped")
    monkeypatch.setitem(sys.modules, "trl", None)
    result = given(tried, "--only", "substring-reward", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["faults"], document["skipped"]) == (0, [], ["substring-reward"])
    assert [(job["id"], job["failed"]) for job in document["healthy"]] == [("flat-groups-skipped", [])]
    assert "TRL is not installed" in result.stderr
    with pytest.raises(InputError, match=r"TRL is not installed.*substring-reward"):
        invoke("faults", "--only", "substring-reward")


def test_the_table_marks_the_gates_column_and_gives_the_cause(trial, given):
    result = given(trial("kl-detached"))
    lines = result.stdout.splitlines()
    heading = next(line for line in lines if line.endswith("| gradient-replay"))
    assert lines[len(GATE_NAMES)].index("X") == heading.index("gradient-replay")
    assert lines[len(GATE_NAMES)].endswith("caught")
    assert "beta" in result.stdout
    assert (result.exit_code, lines[-1]) == (0, "Faults caught: 1 of 1.")


def test_the_widest_table_fits_80_columns(trial):
    tried = trial("kl-detached")
    rows = [Trial(entry, tried.run, tried.twin) for entry in catalogue().values()]
    assert max(len(line) for text in results(rows, True) for line in text.plain.splitlines()) <= 80


def test_only_a_listed_gate_beside_a_qualified_twin_counts(trial, given):
    tried = trial("kl-detached")
    unfinished = dataclasses.replace(tried.twin.judgement, breakages=[Breakage("the split phase broke off")])
    wrong = {
        Finding.MISSED: Trial(dataclasses.replace(tried.entry, gates=["data-ledger"]), tried.run, tried.twin),
        Finding.NO_EFFECT: Trial(tried.entry, tried.twin, tried.twin),
        Finding.FALSE_ALARM: Trial(tried.entry, tried.run, tried.run),
        Finding.INCONCLUSIVE: Trial(tried.entry, tried.run, dataclasses.replace(tried.twin, judgement=unfinished)),
    }
    for finding, each in [*wrong.items(), (Finding.FALSE_ALARM, Trial(catalogue()["loss-zero"], tried.run))]:
        result = given(each)
        assert (each.finding, result.exit_code) == (finding, 1)
        assert finding in result.stdout


def test_the_list_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from rlqual.cli import main; main()"
    listed = subprocess.run([sys.executable, "-c", script, "faults", "--list"], capture_output=True, text=True)
    assert listed.returncode == 0, listed.stderr
    assert "kl-detached (must fail gradient-replay)" in listed.stdout
    document = json.loads(invoke("faults", "--list", "--json").stdout)
    assert [entry["id"] for entry in document["faults"] + document["healthy"]] == list(catalogue())


def test_an_unknown_id_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean `kl-detached`"):
        invoke("faults", "--only", "kl_detach")


def test_a_missing_model_leaves_nothing_behind(tmp_path):
    with pytest.raises(InputError, match=r"^--model.*absent"):
        invoke("faults", "--model", tmp_path / "absent", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
