import pytest

from rlqual.gates.result import Status, Verdict
from tests.gates.random_recipes import random_overrides
from tests.support.runs import ONE_ARM, run_tiny

QUICK = 1


@pytest.mark.parametrize(
    "seed", [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.long) for seed in range(200)]
)
def test_a_random_healthy_recipe_passes_every_gate(seed, tmp_path):
    _, judgement = run_tiny(tmp_path, *random_overrides(seed, tmp_path))
    lacking = {r.gate: r.cause for r in judgement.results if r.status is not Status.PASS and r.gate != "convergence"}
    assert not lacking
    assert judgement.verdict is Verdict.QUALIFIED


@pytest.mark.long
def test_a_sharded_model_passes_every_gate(tmp_path):
    _, judgement = run_tiny(tmp_path, ONE_ARM, "workers={count: 2, sharding: fsdp2}", "training.prompts_per_update=2")
    assert [result.gate for result in judgement.results if result.status is not Status.PASS] == ["convergence"]
