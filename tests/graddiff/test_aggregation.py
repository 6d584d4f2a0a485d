import json
from pathlib import Path

import numpy as np
import pytest

from rlqual.graddiff.aggregation import identify
from rlqual.reference.aggregation import BatchShape, row_weights
from tests.graddiff.arms import pair_of, train_arm

VECTORS = json.loads((Path(__file__).parents[1] / "vectors" / "objectives.json").read_text())["identification"]


def predicted(name, batch):
    batch = VECTORS | batch
    columns = (np.array(batch[key]) for key in ("trained_length", "group_id", "microbatch_id"))
    weights = row_weights(name, BatchShape(*columns, batch["constant_length"]))
    return -(weights * batch["advantage"]) @ np.array(batch["score_sum"])


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_vectors(case):
    batches, expected = case["batches"], case["expected"]
    found = identify(
        np.concatenate([batch["observed_gradient"] for batch in batches]),
        {name: np.concatenate([predicted(name, batch) for batch in batches]) for name in VECTORS["candidates"]},
        VECTORS["residual_threshold"],
    )
    assert (found.verdict, found.matches) == (expected["verdict"], expected["matches"])
    for key in ("scale", "residual"):
        assert [getattr(fit, key) for fit in found.candidates.values()] == pytest.approx(
            expected.get(key, []), abs=1e-9
        )


def test_the_opposite_direction_matches_nothing():
    assert identify(np.array([1.0, 2.0]), {"a": np.array([-1.0, -2.0]), "b": np.zeros(2)}, 1e-6).verdict == "no_match"


@pytest.mark.parametrize(("name", "updates"), [("constant", 2), ("microbatch_token_mean", 1)])
def test_a_real_trainer_s_aggregation_is_identified(base, tmp_path, name, updates):
    other = train_arm(tmp_path, replay=True, updates=updates, objective={"aggregation": name})
    sides = pair_of(base, other).aggregations
    assert [(side.found.matches, side.as_declared) for side in sides] == [(["token_mean"], True), ([name], True)]


@pytest.mark.parametrize(
    "change",
    [{"replay": True}, {}, {"replay": True, "model": {"dtype": "bfloat16"}}],
    ids=["float32", "no replay", "bfloat16"],
)
def test_a_declared_token_mean_that_trains_as_sample_mean_is_named(tmp_path, change):
    pair = pair_of(train_arm(tmp_path / "a", **change), train_arm(tmp_path / "b", "per_sample", **change))
    assert (pair.settings, pair.first.stage) == ({}, "gradient")
    assert [side.as_declared for side in pair.aggregations] == [True, False]
    assert pair.aggregations[1].sentence == "declares `token_mean`, but trains as `sample_mean`"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"parts": "by_position", "replay": True}, "no_match"),
        ({"sampling": {"samples_per_prompt": 1}}, "no_signal"),
        ({"training": {"micro_batch": 12}, "replay": True}, "ambiguous"),
    ],
)
def test_no_name_is_guessed(base, tmp_path, change, verdict):
    assert pair_of(base, train_arm(tmp_path, **change)).aggregations[1].found.verdict == verdict
