"""token-ledger on a response with a tool's result in it, in literal ids: 1 ends a turn, and 8 and 9 are the tool's."""

import pytest

from rlqual.evidence.declaration import Declaration, DeclaredSampling
from rlqual.evidence.records import Plan, Rollout, Sample, TrainedRow, Update
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, WorkerEvidence
from rlqual.gates.judgement import judge_gate

PROMPT, TOKENS, MASK = [2, 3], [4, 1, 8, 9, 5, 6, 1], [True, True, False, False, True, True, True]
DRAWN = [2, 3, 6, 7, 8]


def ledger(trained=DRAWN, tokens=TOKENS, mask=MASK, limit=3):
    sample = Sample(0, 0, "p", PROMPT, tokens, mask=mask)
    worker = WorkerEvidence(0, rollouts={1: Rollout(1, 0, 0, [sample])})
    worker.updates[1] = Update(1, [TrainedRow(1, 0, 0, PROMPT + tokens, trained)], [])
    declared = Declaration(1, 1, sampling=DeclaredSampling(max_new_tokens=limit, stop_tokens=[1]))
    return judge_gate(ArmEvidence("a", Plan(declared=declared), PhaseEvidence("continuous", [worker])), "token-ledger")


def test_each_turn_has_its_own_end_token_and_length_limit():
    result = ledger()
    assert (result.status, result.measured["trained_tokens"]) == ("pass", 5)


def test_a_response_may_end_on_a_tool_s_result():
    assert ledger([2, 3], TOKENS[:4], MASK[:4]).status == "pass"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"trained": list(range(2, 9))},
            "2 tool tokens, or others that the rollout masks, at the completion's positions 2, 3",
        ),
        ({"trained": [2, 3, 6, 8]}, "drops the completion's tokens 5"),
        ({"tokens": [4, 1, 8, 9, 1, 6, 1]}, "goes on after its first end token (id 1, position 4)"),
        ({"limit": 2}, "has 3 tokens, and at most 2"),
    ],
)
def test_a_fault_around_a_tool_s_result_is_named(change, words):
    result = ledger(**change)
    assert result.status == "fail"
    assert words in result.cause
