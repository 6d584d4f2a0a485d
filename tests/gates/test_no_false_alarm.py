import pytest

from rlqual.gates.result import Status, Verdict
from tests.gates.random_recipes import random_overrides
from tests.support.runs import run_tiny

QUICK = 8


@pytest.mark.parametrize(
    "seed", [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.long) for seed in range(200)]
)
def test_a_random_healthy_recipe_passes_every_gate(seed, tmp_path):
    _, judgement = run_tiny(tmp_path, *random_overrides(seed, tmp_path))
    lacking = {r.gate: r.cause for r in judgement.results if r.status is not Status.PASS and r.gate != "convergence"}
    assert not lacking
    assert judgement.verdict is Verdict.QUALIFIED
