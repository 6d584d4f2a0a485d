from pathlib import Path

import pytest

from rlqual.evidence import read_run
from rlqual.gates.table import CHAIN
from rlqual.graddiff.comparison import compare_runs
from rlqual.pipelines.qualify import qualify
from rlqual.recipe.loading import load_recipe
from tests.support.runs import shared_key, shared_launcher
from tests.support.shallow import shallow_model

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = (
    "reward=letter-share",
    "optimizer.lr=1e-3",
    "sampling.samples_per_prompt=5",
    "sampling.max_new_tokens=8",
    "training.prompts_per_update=2",
)
on_both_models = pytest.mark.parametrize(
    "overrides", [pytest.param(TINY, id="tiny"), pytest.param((), id="SmolLM2", marks=pytest.mark.long)]
)


def qualified(name, out, overrides):
    if overrides:
        overrides = (f"model.name={shallow_model()}", *overrides)
    recipe = load_recipe(str(EXAMPLES / f"{name}.yaml"), overrides)
    folder, judgement = qualify(recipe, out, launcher=shared_launcher(), key=shared_key())
    assert judgement.verdict == "qualified", [r.cause for r in judgement.results if r.required and r.cause]
    assert {result.status for result in judgement.results if result.required and result.gate not in CHAIN} == {"pass"}
    return folder.path


def batches_of(path):
    return read_run(path).arms[0].continuous.batches


@on_both_models
def test_aggregation(tmp_path, overrides):
    (pair,) = compare_runs([qualified("aggregation", tmp_path, overrides)]).pairs
    assert pair.first.stage == "gradient"
    assert [side.as_declared for side in pair.aggregations] == [True, True]
    assert "sample_mean" not in pair.aggregations[0].found.matches
    assert pair.aggregations[1].found.matches == ["sample_mean"]


@pytest.mark.long
@on_both_models
def test_aggregation_seeds(tmp_path, overrides):
    shorter = ("training.updates=2", "training.split_after=1", "sampling.samples_per_prompt=3") if overrides else ()
    (learning,) = compare_runs([qualified("aggregation-seeds", tmp_path, overrides + shorter)]).learning
    assert (learning.settings, list(map(len, learning.sides))) == (["objective.aggregation"], [3, 3])
    assert all(measure.difference.interval for measure in learning.measures.values())


@on_both_models
def test_score_centering(tmp_path, overrides):
    batches = batches_of(qualified("score-centering", tmp_path, overrides))
    assert [batch.shares[0].policy_version for batch in batches] == [0, 0, 1, 2]
    assert all(sample.candidate_ids is not None for batch in batches for sample in batch.samples)


@on_both_models
def test_length_bands(tmp_path, overrides):
    samples = [
        sample for batch in batches_of(qualified("length-bands", tmp_path, overrides)) for sample in batch.samples
    ]
    factors = {len(sample.completion): sample.reward / sample.raw_reward for sample in samples if sample.raw_reward}
    assert len(set(factors.values())) > 1
    assert factors == pytest.approx({length: min(1, max(0.5, 1 - (length - 4) / 32)) for length in factors})
