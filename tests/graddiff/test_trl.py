"""Run folders that `rlqual check` made of TRL scripts."""

import json

import pytest

from tests.check.support import check_script
from tests.graddiff.arms import pair_of
from tests.support.cli import rlqual

pytestmark = pytest.mark.long


def test_trl_runs_part_where_their_loss_types_do_and_compare_with_ours(base, tmp_path):
    dapo, again, grpo = (check_script(tmp_path, loss_type=name).folder for name in ("dapo", "dapo", "grpo"))
    assert (pair_of(dapo, again).first, pair_of(dapo, again).problems) == (None, [])

    pair = pair_of(dapo, grpo)
    assert (pair.same_prompts, pair.first.stage) == (True, "gradient")
    assert [side.found.matches for side in pair.aggregations] == [["token_mean"], ["sample_mean"]]

    pair = pair_of(base, dapo)
    assert (pair.same_prompts, pair.first.stage) == (False, "prompts")


def test_two_checks_differ_in_the_scripts_words_and_in_nothing_of_ours(tmp_path):
    other_reward = (
        "def shortness(completions, **_):\n    return [-len(text) for text in completions]\nreward = shortness"
    )
    first = check_script(tmp_path, quick=True).folder
    second = check_script(tmp_path, other_reward, quick=True, temperature=0.7).folder
    compared = json.loads(rlqual("compare", first, second, "--json").stdout)
    (pair,) = json.loads(rlqual("graddiff", first, second, "--json").stdout)["pairs"]
    assert set(compared["confounding_keys"]) == set(pair["settings"]) == {"GRPOConfig.temperature", "reward_funcs"}
    for command in ("compare", "graddiff"):
        assert "shortness" in rlqual(command, first, second).stdout
