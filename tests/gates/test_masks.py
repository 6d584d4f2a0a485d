"""token-ledger on a response with a tool's result in it, in literal ids: 1 ends a turn, and 8 and 9 are the tool's."""

import pytest

from rlqual.evidence.arrays import integers
from rlqual.evidence.declaration import Declaration, DeclaredSampling
from rlqual.evidence.records import Plan, Rollout, Update
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, WorkerEvidence
from rlqual.gates.judgement import judge_gate

PROMPT, TOKENS, MASK = [2, 3], [4, 1, 8, 9, 5, 6, 1], [True, True, False, False, True, True, True]
DRAWN = [2, 3, 6, 7, 8]


def ledger(trained=DRAWN, tokens=TOKENS, mask=MASK, limit=3, finish="stop", sequences=None):
    sample = Trajectory.of(PROMPT, tokens, mask, finish=finish)
    worker = WorkerEvidence(0, rollouts={1: Rollout(1, 0, 0)}, trajectories={1: [sample]})
    worker.updates[1], worker.segments[1] = Update(1, []), [Segment(1, 0, sample.tokens, integers(trained))]
    declared = Declaration(
        1, 1, sampling=DeclaredSampling(max_new_tokens=limit, stop_tokens=[1], stop_sequences=sequences)
    )
    return judge_gate(ArmEvidence("a", Plan(declared=declared), PhaseEvidence("continuous", [worker])), "token-ledger")


def test_each_turn_has_its_own_end_token_and_length_limit():
    result = ledger()
    assert (result.status, result.measured["trained_tokens"]) == ("pass", 5)


def test_a_stop_sequence_ends_a_turn_unless_a_tool_wrote_part_of_it():
    assert ledger(tokens=[4, 1, 8, 9, 5, 6, 7], sequences=[[6, 7], [9, 5], [8, 9]]).status == "pass"


def test_an_episode_may_run_out_of_turns():
    assert ledger(finish="length").status == "pass"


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
        ({"sequences": [[5, 6]]}, "goes on after its first stop sequence (ids [5, 6], position 4)"),
        ({"tokens": [4, 1, 8, 9, 5, 6, 7], "sequences": [[5, 7]]}, "has no end token"),
        ({"limit": 2}, "has 3 tokens, and at most 2"),
    ],
)
def test_a_fault_around_a_tool_s_result_is_named(change, words):
    result = ledger(**change)
    assert result.status == "fail"
    assert words in result.cause
