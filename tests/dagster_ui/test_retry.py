import os
import signal

import dagster as dg
import pytest

from rlqual.files import sha256_file
from rlqual.pipelines import stages
from rlqual.pipelines.standing import definitions
from rlqual.receipts import verify
from tests.dagster_ui.support import RECIPE, Sensor, failures, folder_of, made, qualify, saved_gates, settings_in
from tests.support.marks import long_but
from tests.support.runs import shared_key

REWARD = """
import os, signal
from pathlib import Path

HERE = Path(__file__).parent

def score(completion_ids, completions, **_):
    if (HERE / "trouble").exists() and any(HERE.parent.glob("runs/*/*/evidence/grpo/split")):
        if (HERE / "trouble").stat().st_size:  # a file that is read is an input, and a retry must find it unchanged
            driver = (HERE / "trouble").read_text()
            (HERE / "trouble").unlink()
            os.kill(int(driver), signal.SIGINT)
            signal.pause()
        raise ConnectionError("the judge is down")
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


@pytest.fixture
def settings(tmp_path):
    """The reward fails from the split phase on, until the file `trouble` is gone."""
    recipe = RECIPE.replace("letter-share", "reward.py:score")
    return settings_in(tmp_path, {"mine.yaml": recipe, "reward.py": REWARD, "trouble": ""})


@pytest.fixture
def launch(tmp_path, lasting_instance):
    job = dg.build_reconstructable_job("tests.dagster_ui.support", "job_in", (str(tmp_path),))

    def launch(retrying=None, from_failure=False):
        options = retrying and dg.ReexecutionOptions(retrying.run_id)
        if from_failure:
            options = dg.ReexecutionOptions.from_failure(retrying.run_id, lasting_instance)
        tags = {"dagster/partition": "mine.yaml"}
        return dg.execute_job(job, lasting_instance, tags=tags, reexecution_options=options)

    return launch


def files_of(folder):
    return {path: (sha256_file(path), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("from_failure", long_but([True, False], 0))
def test_a_retry_keeps_the_finished_phase_and_overwrites_nothing(settings, launch, from_failure):
    broken = launch()
    folder = folder_of(broken)
    assert "the judge is down" in failures(broken)["split"]
    assert made(broken)["receipt"]["verdict"] == "inconclusive"
    assert "qualified" not in made(broken)
    finished = files_of(folder / "evidence" / "grpo" / "continuous")
    before = {sha256 for path, (sha256, _) in files_of(folder).items() if "checkpoints" not in path.parts}

    (settings.recipes / "trouble").unlink()
    retried = launch(broken, from_failure)

    assert retried.success, failures(retried)
    assert made(retried)["qualified"]["run_dir"] == str(folder)
    assert files_of(folder / "evidence" / "grpo" / "continuous") == finished
    assert before <= {sha256 for sha256, _ in files_of(folder).values()}
    assert verify(folder, [shared_key().public_path]).accepted


@pytest.mark.long
def test_a_retry_after_an_edit_never_mixes_the_two_recipes(settings, launch):
    broken = launch()
    before = files_of(folder_of(broken))
    recipe = settings.recipes / "mine.yaml"
    recipe.write_text(recipe.read_text().replace("lr: 1e-3", "lr: 2e-3"))

    assert "recipe changed" in failures(launch(broken, from_failure=True))["split"]
    assert folder_of(launch(broken)) != folder_of(broken)
    assert files_of(folder_of(broken)) == before


def test_under_a_teams_executor_a_broken_phase_still_leads_to_a_receipt(settings, instance):
    result = qualify(settings, instance, "mine.yaml")

    assert list(failures(result)) == ["receipt"]
    assert "the judge is down" in made(result)["split"]["grpo/status"]
    assert "the judge is down" in made(result)["receipt"]["cause"]


def test_an_interrupted_run_is_signed_as_far_as_it_got(settings, launch):
    (settings.recipes / "trouble").write_text(str(os.getpid()))
    result = launch()
    folder = folder_of(result)

    assert not result.success
    assert saved_gates(folder)["broke_off"][0].endswith("interrupted by a request to terminate the Dagster run.")
    assert "Re-execute keeps the phases" in (folder / "summary.md").read_text()
    assert verify(folder, [shared_key().public_path]).predicate["verdict"] == "inconclusive"


@pytest.fixture
def terminate_in(monkeypatch, lasting_instance):
    """Has the next call of a stage meet what Terminate does: a new status, then SIGINT."""

    def terminate_in(name):
        def stage(*arguments, **options):
            monkeypatch.setattr(stages, name, real)
            lasting_instance.report_run_canceling(lasting_instance.get_runs(limit=1)[0])
            signal.raise_signal(signal.SIGINT)

        real = getattr(stages, name)
        monkeypatch.setattr(stages, name, stage)

    return terminate_in


@pytest.mark.long
def test_a_stop_during_gates_costs_no_training_and_a_stopped_edit_is_not_vouched_for(
    settings, launch, terminate_in, lasting_instance
):
    def status():
        key = dg.AssetKey(["rlqual", "qualified"])
        partitions = definitions(settings).resolve_assets_def(key).partitions_def
        return lasting_instance.get_status_by_partition(key, ["mine.yaml"], partitions)["mine.yaml"].value

    (settings.recipes / "trouble").unlink()
    terminate_in("audit")
    stopped = launch()
    evidence = files_of(folder_of(stopped) / "evidence")
    assert lasting_instance.get_run_by_id(stopped.run_id).status is dg.DagsterRunStatus.CANCELED
    retried = launch(stopped)
    assert made(retried)["qualified"]["run_dir"] == str(folder_of(stopped))
    assert files_of(folder_of(stopped) / "evidence") == evidence

    terminate_in("run_phase")
    assert folder_of(launch(retried)) != folder_of(stopped)  # a run that had its verdict starts anew
    sensor = Sensor(settings, lasting_instance)
    assert (status(), sensor.tick()) == ("MATERIALIZED", {})

    recipe = settings.recipes / "mine.yaml"
    recipe.write_text(recipe.read_text().replace("lr: 1e-3", "lr: 2e-3"))
    assert sensor.tick() == {"mine.yaml": "recipe changed"}
    terminate_in("run_phase")
    launch()
    assert (status(), sensor.tick()) == ("FAILED", {"mine.yaml": "the last run was interrupted"})
