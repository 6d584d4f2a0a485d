"""Shipped recipes on the real model. Run with `-s` to see the figures."""

import os

import pytest
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.faults.catalogue import catalogue
from rlqual.gates.result import Status, Verdict
from rlqual.pipelines import stages
from rlqual.pipelines.qualify import qualify
from rlqual.recipe.loading import load_recipe
from tests.support.runs import ONE_ARM, result_of, shared_key, shared_launcher

pytestmark = pytest.mark.long

GSM8K = os.environ.get("RLQUAL_GSM8K", "")


def qualified(tmp_path, recipe, *overrides):
    return qualify(load_recipe(recipe, overrides), tmp_path / "run", launcher=shared_launcher(), key=shared_key())[1]


def test_both_arms_converge(tmp_path):
    judgement = qualified(tmp_path, "converge")
    for arm in ("grpo", "rltt"):
        print(arm, result_of(judgement, "convergence", arm).measured)
    assert {result.status for result in judgement.results} == {Status.PASS}
    assert judgement.verdict is Verdict.QUALIFIED


@pytest.mark.parametrize(("overrides", "fault"), [(["optimizer.lr=1e-8"], None), ([], "loss-sign-flipped")])
def test_a_run_that_cannot_learn_does_not_converge(tmp_path, overrides, fault):
    folder = stages.prepare(load_recipe("converge", [ONE_ARM, "training.replay=false", *overrides]), tmp_path / "run")
    parts = fault and catalogue()[fault].parts
    assert stages.run_phase(folder, "grpo", "continuous", shared_launcher(), parts=parts).status == "finished"
    result = result_of(stages.audit(folder), "convergence")
    print(result.status, result.measured)
    assert "interval" in result.measured
    assert result.status is not Status.PASS


@pytest.mark.skipif(not GSM8K, reason="RLQUAL_GSM8K names no file of GSM8K's problems")
def test_gsm8k_in_24_tokens_does_not_qualify_for_its_length(tmp_path):
    frozen = CliRunner().invoke(app, ["freeze", GSM8K, "--out", str(tmp_path / "packet")])
    assert frozen.exit_code == 0, frozen.output
    judgement = qualified(tmp_path, "smoke", ONE_ARM, f"packet={tmp_path / 'packet'}")
    assert judgement.verdict is not Verdict.QUALIFIED
    assert "max_new_tokens" in result_of(judgement, "mixed-reward-groups").to_json()["cause"]
