"""Real runs that train without complaint, or nearly, and are rejected at the right link of the chain."""

import dataclasses
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from rlqual.evidence import read_run
from rlqual.evidence.records import Outcome
from rlqual.gates.result import Status, Verdict
from rlqual.gates.table import CHAIN
from rlqual.models.folders import locate, weight_files_sha256
from rlqual.pipelines import stages
from rlqual.recipe.loading import load_recipe
from rlqual.trainer.phases import run_phase
from tests.support.runs import ONE_ARM, result_of, run_tiny, shared_launcher

MISTAKES = "tests.faults.mistakes"
SMALL = (ONE_ARM, "training.prompts_per_update=2")
CHAIN_ONLY = (*SMALL, "training.replay=false")  # no link of the chain needs the replay


def assert_rejected_at(judgement, gate, cause):
    """The links before it hold, and those after it claim nothing."""
    assert judgement.verdict is Verdict.REJECTED
    place = CHAIN.index(gate)
    statuses = [result_of(judgement, link).status for link in CHAIN]
    assert statuses == [Status.PASS] * place + [Status.FAIL] + [Status.BLOCKED] * (len(CHAIN) - place - 1)
    assert re.search(cause, result_of(judgement, gate).cause), result_of(judgement, gate).cause
    assert result_of(judgement, gate).advice


def run_through(launcher, folder):
    for phase in ("continuous", "split", "resume"):
        stages.run_phase(folder, "grpo", phase, launcher)
    return stages.audit(folder)


@pytest.mark.parametrize(
    ("override", "cause"), [("optimizer.name=sgd", "SGD"), ("optimizer.lr=0", r"rate is 0|rate of 0")]
)
def test_an_optimizer_that_cannot_qualify(tmp_path, override, cause):
    folder, judgement = run_tiny(tmp_path, *SMALL, override)
    assert_rejected_at(judgement, "adam-state-change", cause)
    assert [failure.gate for failure in judgement.failures] == ["adam-state-change"]
    assert read_run(folder.path).arms[0].split.outcome.status == "skipped"


def test_a_constant_reward_whose_only_gradient_is_the_kl_term(tmp_path):
    (tmp_path / "constant.py").write_text("def score(solution_str):\n    return 1.0\n")
    folder, judgement = run_tiny(tmp_path, *CHAIN_ONLY, f"reward={tmp_path / 'constant.py'}:score")
    assert read_run(folder.path).arms[0].continuous.steps[-1].gradient_norm > 0
    assert_rejected_at(judgement, "mixed-reward-groups", "no group has reward spread.*all right")


def test_every_token_masked(tmp_path):
    short = ["sampling={max_new_tokens: 1, temperature: 50}", "training={prompts_per_update: 2, updates: 2}"]
    _, judgement = run_tiny(tmp_path, *CHAIN_ONLY, "objective.mask_truncated=true", *short)
    assert_rejected_at(judgement, "nonzero-masked-advantages", "truncated")


def test_a_gradient_that_is_not_finite(tmp_path):
    _, judgement = run_tiny(tmp_path, *CHAIN_ONLY, parts=f"{MISTAKES}:infinite_gradient")
    assert_rejected_at(judgement, "finite-gradients", r"update 2.*model\.layers\.2\.mlp\.up_proj\.weight")


@pytest.mark.parametrize(("what", "cause"), [("adam", "Adam"), ("rng", "RNG"), ("cursor", "cursor")])
def test_a_resume_that_drops_something(tmp_path, what, cause):
    _, judgement = run_tiny(tmp_path, *CHAIN_ONLY, parts=f"{MISTAKES}:resume_drops:{what}")
    assert_rejected_at(judgement, "resume-recovery", cause)
    assert judgement.failures[0].gate == "resume-recovery"


def test_a_resume_in_the_process_that_saved(tmp_path):
    class InThisProcess:
        def run_phase(self, job, progress):
            run_phase(job)
            return Outcome("finished")

    folder = stages.prepare(load_recipe("tiny", CHAIN_ONLY), tmp_path / "run")
    assert_rejected_at(run_through(InThisProcess(), folder), "resume-recovery", "same process")


def test_weights_that_differ_from_their_pin_at_the_driver(tmp_path):
    folder, judgement = run_tiny(tmp_path, *CHAIN_ONLY, f"model.sha256={'ab' * 32}")
    assert_rejected_at(judgement, "input-audit", f"{weight_files_sha256(locate('tiny'))[:12]}.*abababababab")
    assert not read_run(folder.path).arms[0].continuous.workers


def test_weights_that_differ_from_their_pin_at_a_worker(tmp_path):
    stale = shutil.copytree(locate("tiny"), tmp_path / "stale")
    weights = load_file(stale / "model.safetensors")
    save_file({name: weight * 1.001 for name, weight in weights.items()}, stale / "other", {"format": "pt"})
    (stale / "other").replace(stale / "model.safetensors")

    class OnANodeWithAStaleCopy:
        def run_phase(self, job, progress):
            return shared_launcher().run_phase(dataclasses.replace(job, model_folder=stale), progress)

    recipe = load_recipe("tiny", [*CHAIN_ONLY, f"model.sha256={weight_files_sha256(locate('tiny'))}"])
    judgement = run_through(OnANodeWithAStaleCopy(), stages.prepare(recipe, tmp_path / "run"))
    assert_rejected_at(judgement, "input-audit", f"worker 0.*{weight_files_sha256(stale)[:12]}")


def test_one_bit_of_one_workers_loaded_weights(tmp_path):
    _, judgement = run_tiny(tmp_path, *CHAIN_ONLY, "workers.count=2", parts=f"{MISTAKES}:other_weights_on_rank_1")
    assert_rejected_at(judgement, "input-audit", "worker 1.*weights")
