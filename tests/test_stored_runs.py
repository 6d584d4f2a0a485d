"""What each released version stored still opens whole, with the same results."""

import json

import pytest

from rlqual.evidence.layout import RunFolder
from rlqual.packets import load_packet
from rlqual.pipelines import folders, stages
from rlqual.pipelines.audit import audit_saved
from rlqual.receipts import verify
from rlqual.trainer import checkpoints
from rlqual.trainer.team import Team
from tests.support.stored import stored_run, unpacked

NO_SAMPLER_LOGPROBS = {"logprob-agreement"}
# What the release said of each receipt, today's verdict on its evidence, and the gates whose pass was hollow.
KINDS = {
    "recipe": ([], "qualified", set()),
    "two-ranks": ([], "qualified", set()),
    "bfloat16": ([], "qualified", set()),
    "trl-lora-dropout": ([], "inconclusive", {"logprob-agreement"}),
    "nondeterministic": ([], "qualified", {"heldout-equality", *NO_SAMPLER_LOGPROBS}),
    "bare-loop": (
        [],
        "qualified",
        {"input-audit", "data-ledger", "token-ledger", "update-replay", *NO_SAMPLER_LOGPROBS},
    ),
    "rejected": (
        ["the verdict is rejected, not qualified: gradient-replay failed in arm script"],
        "rejected",
        {"advantage-replay", *NO_SAMPLER_LOGPROBS},
    ),
    "broken": (["the verdict is inconclusive, not qualified"], "inconclusive", NO_SAMPLER_LOGPROBS),
}


def folder_of(kind):
    return unpacked("version-1") / "run" if kind == "recipe" else stored_run(kind)


@pytest.mark.parametrize("kind", KINDS)
def test_the_receipt_verifies_as_it_did(kind):
    folder = folder_of(kind)
    result = verify(folder, [folder.with_name("rlqual.pub")])
    assert (result.intact, result.problems) == (True, KINDS[kind][0])


@pytest.mark.parametrize("kind", KINDS)
def test_the_evidence_gives_the_stored_results_or_says_which_changed(kind):
    folder, (_, verdict, hollow) = folder_of(kind), KINDS[kind]
    saved = {gate["gate"]: gate["status"] for gate in json.loads((folder / "gates.json").read_text())["gates"]}
    judgement = audit_saved(RunFolder(folder))
    assert judgement.verdict == verdict
    assert {result.gate: result.status for result in judgement.results} == saved | dict.fromkeys(hollow, "unmeasured")
    for gate in hollow:
        assert any(f"{gate} was signed as `pass`, and is now `unmeasured`" in note for note in judgement.notes)


def test_strict_refuses_a_stored_receipt_with_an_unmeasured_gate():
    keys = [stored_run("rlqual.pub")]
    assert verify(stored_run("two-ranks"), keys, strict=True).accepted
    assert "reward-replay did not pass" in " ".join(verify(stored_run("bare-loop"), keys, strict=True).problems)


def test_the_recipe_packet_and_checkpoint_open():
    folder = RunFolder(folder_of("recipe"))
    ((name, arm),) = stages.saved_recipe(folder).arms.items()
    assert arm.model.lora.rank == 1
    assert len(load_packet(folders.packet_copy(folder, name)).train) == 12
    (checkpoint,) = folder.checkpoints(name).glob("update-*")
    checkpoints.check(checkpoint, Team(0, 1))
