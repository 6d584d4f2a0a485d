import json

import pytest
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.errors import InputError
from rlqual.pipelines import stages
from rlqual.recipe.loading import load_recipe
from tests.support.runs import shared_launcher


def command(*arguments):
    return CliRunner().invoke(app, ["graddiff", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    arms = "arms={one: {}, two: {workers: {count: 2}}, fast: {optimizer: {lr: 2e-3}}}"
    recipe = load_recipe("tiny", [arms, "training={replay: false, updates: 2, prompts_per_update: 2}"])
    folder = stages.prepare(recipe, tmp_path_factory.mktemp("run"))
    for arm in recipe.arms:
        stages.run_phase(folder, arm, "continuous", shared_launcher())
    return folder.path


def test_a_second_worker_is_rounding_and_the_earliest_pair_stands_at_the_top(run):
    result = command(run, "--json")
    document = json.loads(result.stdout)
    workers, rate = document["pairs"]
    assert (result.exit_code, document["first_difference"], rate["first_difference"]) == (0, "update", "update")
    assert (workers["first_difference"], workers["first_rounding"]["update"], workers["updates_alike"]) == (None, 1, 2)
    assert [side["as_declared"] for side in workers["aggregations"]] == [True, True]


def test_chosen_arms_on_the_terminal(run):
    text = command(run, "--arms", "one", "two").stdout
    assert text.startswith("First difference: none, beyond rounding.")
    assert all(words in text for words in ("workers.count: 1 against 2", "same packet", "model.layers.0"))


def test_two_runs_are_paired_by_their_arms_names(run):
    document = json.loads(command(run, run, "--json").stdout)
    assert (document["first_difference"], len(document["pairs"])) == (None, 3)
    assert json.loads(command(run, run, "--arms", "one", "fast", "--json").stdout)["first_difference"] == "update"


def test_bad_input_names_the_fix(run, base, tmp_path):
    for arguments, words in [
        ([base], "second run folder"),
        ([run, base], "--arms A B"),
        ([tmp_path], "not a run folder"),
    ]:
        with pytest.raises(InputError, match=words):
            command(*arguments)
