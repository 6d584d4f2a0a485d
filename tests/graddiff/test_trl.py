"""Run folders that `rlqual check` made of TRL scripts."""

import pytest

from tests.check.support import check_script
from tests.graddiff.arms import pair_of

pytestmark = pytest.mark.long


def test_trl_runs_part_where_their_loss_types_do_and_compare_with_ours(base, tmp_path):
    dapo, again, grpo = (check_script(tmp_path, loss_type=name).folder for name in ("dapo", "dapo", "grpo"))
    assert (pair_of(dapo, again).first, pair_of(dapo, again).problems) == (None, [])

    pair = pair_of(dapo, grpo)
    assert (pair.same_prompts, pair.first.stage) == (True, "gradient")
    assert [side.found.matches for side in pair.aggregations] == [["token_mean"], ["sample_mean"]]

    pair = pair_of(base, dapo)
    assert (pair.same_prompts, pair.first.stage) == (False, "prompts")
