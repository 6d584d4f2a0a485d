import dataclasses
import shutil

import dagster as dg
import pytest

from rlqual.gates.result import Suspicion
from rlqual.gates.table import GATE_NAMES
from rlqual.pipelines import stages
from rlqual.pipelines.qualify import qualify as qualify_directly
from rlqual.pipelines.standing import definitions
from rlqual.receipts import generate_keys, verify
from rlqual.recipe.loading import load_recipe
from tests.dagster_ui.support import (
    FAULTY,
    RECIPE,
    checks,
    failures,
    folder_of,
    made,
    qualify,
    saved_gates,
    settings_in,
)
from tests.support.runs import shared_key, shared_launcher

ASSETS = ["packet", "continuous", "split", "resume", "gates", "receipt", "qualified"]


def test_a_recipe_gets_the_same_gate_results_as_from_the_command_line(tmp_path, instance):
    recipe = RECIPE.replace("replay: false", "replay: true") + "arms: {grpo: {}, other: {training: {seed: 1}}}\n"
    settings = settings_in(tmp_path, {"mine.yaml": recipe}, report_links=True)
    result = qualify(settings, instance, "mine.yaml")
    loaded = load_recipe(str(settings.recipes / "mine.yaml"))
    direct, _ = qualify_directly(loaded, tmp_path / "direct", launcher=shared_launcher(), key=shared_key())

    assert result.success, failures(result)
    assert list(made(result)) == ASSETS
    assert saved_gates(folder_of(result)) == saved_gates(direct.path)
    assert verify(folder_of(result), [shared_key().public_path]).accepted
    found = checks(result)
    assert set(found) == {gate.replace("-", "_") for gate in GATE_NAMES} - {"convergence"} | {"verified"}
    for gate in (gate for gate in saved_gates(direct.path)["gates"] if gate["required"]):
        check = found[gate["gate"].replace("-", "_")]
        assert check.passed
        assert check.metadata[f"{gate['arm']}/status"].value == gate["status"]
        for name, value in gate["measured"].items():
            if isinstance(value, int | float):
                assert check.metadata[f"{gate['arm']}/{name}"].value == value
    assert {asset["open report"] for asset in made(result).values()} == {f"/reports/{result.run_id}"}
    assert made(result)["continuous"]["other/grad_norm"] > 0
    assert made(result)["resume"]["grpo/updates"] == 1
    assert "| resume-recovery | pass" in made(result)["gates"]["summary"]


def test_a_rejected_run_gets_its_receipt_and_is_not_qualified(tmp_path, instance):
    settings = settings_in(tmp_path, {"sgd.yaml": FAULTY})
    result = qualify(settings, instance, "sgd.yaml")

    assert not result.success
    assert list(made(result)) == ASSETS[:-1]
    assert made(result)["receipt"]["verdict"] == "rejected"
    adam, resume, verified = (checks(result)[name] for name in ("adam_state_change", "resume_recovery", "verified"))
    assert (adam.passed, adam.severity) == (False, dg.AssetCheckSeverity.ERROR)
    assert "the optimizer is SGD" in adam.metadata["cause"].value
    assert (resume.passed, resume.metadata["status"].value) == (False, "blocked")
    assert not verified.passed
    assert "adam-state-change" in verified.description
    assert "rejected" in failures(qualify(settings, instance, "sgd.yaml", only=["qualified"]))["qualified"]


def test_qualified_alone_needs_a_receipt_that_verifies_and_is_for_todays_recipe(tmp_path, instance):
    settings = settings_in(tmp_path, {"mine.yaml": RECIPE})

    def refusal(settings=settings):
        result = qualify(settings, instance, "mine.yaml", only=["qualified"])
        assert result.success == ("qualified" in made(result))
        return failures(result).get("qualified")

    assert "has no run folder" in refusal()
    folder = folder_of(qualify(settings, instance, "mine.yaml"))
    assert refusal() is None
    stranger = generate_keys(tmp_path / "stranger").public_path
    assert "Refused" in refusal(dataclasses.replace(settings, trusted_keys=[stranger]))
    assert refusal(dataclasses.replace(settings, trusted_keys=[stranger, shared_key().public_path])) is None
    (settings.recipes / "mine.yaml").write_text(FAULTY)
    assert "changed since the run began: recipe" in refusal()
    (settings.recipes / "mine.yaml").write_text(RECIPE)
    (folder / "report.html").write_text("all is well")
    assert "report.html" in refusal()
    shutil.rmtree(folder)
    assert "has no run folder" in refusal()


@pytest.mark.long
def test_overrides_reach_the_run_but_do_not_qualify_the_file(tmp_path, instance):
    settings = settings_in(tmp_path, {"sgd.yaml": FAULTY})
    overrides = {"optimizer": {"name": "adamw", "clip_norm": None}, "set": ["training.seed=7"]}
    result = qualify(settings, instance, "sgd.yaml", overrides)

    assert result.success, failures(result)
    assert list(made(result)) == ASSETS[:-1]
    arm = verify(folder_of(result), [shared_key().public_path]).predicate["recipe"]["arms"]["grpo"]
    assert (arm["optimizer"]["name"], arm["optimizer"]["clip_norm"], arm["training"]["seed"]) == ("adamw", None, 7)
    assert arm["optimizer"]["lr"] == 1e-3
    shown = instance.get_run_by_id(result.run_id).tags["rlqual/overrides"]
    assert set(shown.split(", ")) == {'optimizer.name="adamw"', "optimizer.clip_norm=null", "training.seed=7"}
    assert {asset["overrides"] for asset in made(result).values()} == {shown}
    assert checks(result)["adam_state_change"].description.startswith("With optimizer.")
    assert (folder_of(result) / "summary.md").read_text().startswith(f"## sgd with {shown}: qualified")


def test_waivers_accepted_failures_and_warnings_stand_beside_the_verdict(tmp_path, instance, monkeypatch):
    def audit(*arguments, audit=stages.audit):
        judgement = audit(*arguments)
        measured = {"coverage": {"rows": {"compared": 3, "recorded": 4}}}
        warnings = [Suspicion("reward", "It is long.")]
        warned = dataclasses.replace(judgement.results[0], measured=measured, warnings=warnings)
        return dataclasses.replace(judgement, results=[warned, *judgement.results[1:]])

    monkeypatch.setattr(stages, "audit", audit)
    recipe = FAULTY + "accept: {adam-state-change: SGD on purpose}\n"
    recipe += "allow_unmeasured: [reward-replay, logprob-agreement, gradient-replay, update-replay]\n"
    result = qualify(settings_in(tmp_path, {"mine.yaml": recipe}), instance, "mine.yaml")

    assert result.success, failures(result)
    for asset in ("gates", "receipt", "qualified"):
        shown = made(result)[asset]
        assert shown["accepted"] == "adam-state-change (SGD on purpose)"
        assert "gradient-replay (allowed to stay unmeasured)" in shown["waived"]
        assert "reward: It is long." in shown["warnings"]
    found = checks(result)
    assert {check.severity for check in found.values() if not check.passed} == {dg.AssetCheckSeverity.WARN}
    assert found["adam_state_change"].description.startswith("Failed, and accepted (SGD on purpose)")
    assert found["gradient_replay"].description.startswith("Waived (allowed to stay unmeasured)")
    assert found["input_audit"].description.endswith("Warning: It is long.")
    assert found["input_audit"].metadata["grpo/coverage/rows/compared"].value == 3


@pytest.mark.parametrize(
    "overrides", [{"optimizer": {"name": "lion"}}, {"training": {"updates": "many"}}, {"optimiser": {"lr": 0.1}}]
)
def test_an_override_of_the_wrong_type_launches_nothing(tmp_path, instance, overrides):
    with pytest.raises(dg.DagsterInvalidConfigError):
        qualify(settings_in(tmp_path), instance, "tiny", overrides)


def test_a_bad_recipe_fails_its_first_step_with_the_line_and_leaves_no_folder(tmp_path, instance):
    settings = settings_in(tmp_path, {"typo.yaml": RECIPE + "trainnig: {updates: 3}\n"})
    result = qualify(settings, instance, "typo.yaml")

    assert "typo.yaml, line 6" in failures(result)["packet"]
    assert not made(result)
    assert not settings.runs.exists()


@pytest.mark.long
def test_a_teams_own_asset_runs_only_behind_qualified(tmp_path, instance):
    @dg.asset(deps=[["rlqual", "qualified"]])
    def packet():  # a name of ours, outside our prefix
        return "launched"

    ours = definitions(settings_in(tmp_path, {"good.yaml": RECIPE, "bad.yaml": FAULTY}, keep_checkpoints=1))
    theirs = dg.Definitions([packet], jobs=[dg.define_asset_job("all")], executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(theirs, ours)
    dg.Definitions.validate_loadable(merged)

    def launched(partition):
        job = merged.resolve_job_def("all")
        result = job.execute_in_process(instance=instance, partition_key=partition, raise_on_error=False)
        return any(event.step_key == "packet" and event.is_step_success for event in result.all_events)

    assert launched("good.yaml")
    assert not launched("bad.yaml")


def test_the_served_definitions_load_with_every_phase_in_one_pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from rlqual.pipelines.definitions import defs

    dg.Definitions.validate_loadable(defs)
    pools = {asset.key.path[-1]: asset.op.pool for asset in defs.assets}
    assert pools == dict.fromkeys([*ASSETS, "comparison"]) | dict.fromkeys(ASSETS[1:4], "rlqual_device")
