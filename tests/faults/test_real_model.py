"""Three faults on SmolLM2, at the rate that real recipes use. Run with `-s` to see the margins."""

import pytest

from rlqual.faults.catalogue import catalogue
from rlqual.gates.result import Status
from rlqual.pipelines import stages
from rlqual.recipe.loading import load_recipe
from tests.support.runs import ONE_ARM, result_of, shared_launcher

pytestmark = pytest.mark.long

SHORT = [ONE_ARM, "reward=letter-share", "training={updates: 2, split_after: 1, prompts_per_update: 1, micro_batch: 3}"]
FAULTS = {
    "trainer-ignores-temperature": ("logprob-agreement", "temperature 1"),
    "mean-of-microbatch-means": ("gradient-replay", "per micro-batch"),
    "clip-counts-tied-twice": ("update-replay", "declared limit"),
}


def judge_continuous(tmp_path, parts=None):
    folder = stages.prepare(load_recipe("smoke", SHORT), tmp_path / "run")
    assert stages.run_phase(folder, "grpo", "continuous", shared_launcher(), parts=parts).status == "finished"
    return stages.audit(folder)


def test_their_healthy_twin(tmp_path):
    judgement = judge_continuous(tmp_path)
    assert judgement.failures == []
    for gate, _ in FAULTS.values():
        print(gate, result_of(judgement, gate).measured)
        assert result_of(judgement, gate).status is Status.PASS


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_named(tmp_path, fault):
    gate, wording = FAULTS[fault]
    result = result_of(judge_continuous(tmp_path, catalogue()[fault].parts), gate)
    print(fault, result.cause, result.measured)
    assert result.status is Status.FAIL
    assert wording in result.cause
