"""Tool results, packed rows, stop sequences and rows that change their rank: healthy, and each with faulty twins."""

from pathlib import Path

import pytest

from rlqual.capture.session import Options
from rlqual.evidence.records import Waivers
from tests.check.support import check_in, model_folder, warm
from tests.recorder.example import check_example
from tests.support.marks import long_but

LOOP = str(Path(__file__).with_name("agent_loop.py"))


def check_loop(folder, features, **wanted):
    command = warm(LOOP, processes=2 if "moved" in features else 1)
    options = Options(own_model="stop-sequence" in features)  # a hook makes that model prefer the sequence
    return check_in(folder, [*command, model_folder(), *features.split()], options, **wanted)


@pytest.mark.parametrize(
    "features",
    long_but(
        [
            "tool per-token",
            "packed",
            "stop-sequence",
            "moved bare",
            "tool stop-sequence generate packed dropout moved",
        ],
        0,
        1,
        2,
        3,
    ),
)
def test_a_healthy_loop_qualifies_with_nothing_waived(tmp_path, features):
    checked = check_loop(tmp_path, features)
    checked.assert_healthy()
    assert checked.judgement.waived == {}
    phase = checked.arm.continuous
    samples = [sample for batch in phase.batches for sample in batch.samples]
    arose = {
        "tool": all(len(sample.spans) == 2 for sample in samples),
        "packed": any(segment.packed_after for segment in phase.steps[0].segments),
        "stop-sequence": any(sample.finish == "stop" and sample.tokens[-1] != 1 for sample in samples),
        "moved": any(segment.sample >= 8 for segment in phase.steps[0].segments_by_rank[0]),
    }
    assert {name for name, did in arose.items() if did} == arose.keys() & set(features.split())


@pytest.mark.long
@pytest.mark.parametrize(
    "features",
    [
        "tool generate whole",
        "tool whole no-finish",
        "tool generate tool-stops",
        "tool generate longer no-limit",
        "stop-sequence twice abort",
        "packed each",
        "packed filler per-token one-masked",
        "moved central",
    ],
)
def test_an_odd_but_healthy_loop_raises_no_alarm(tmp_path, features):
    check_loop(tmp_path, features, waivers=Waivers(quick=True)).assert_waived("resume-recovery", "heldout-equality")


@pytest.mark.parametrize(
    ("features", "gate", "cause"),
    [
        ("tool trains-tool", "token-ledger", "tool"),
        ("tool generate other-stop", "effective-config", "sampling.stop_tokens"),
        ("packed attends-across", "logprob-agreement", "packed"),
        ("packed fading", "advantage-replay", "reaches the loss with the advantage"),
        ("stop-sequence ignores-stop", "token-ledger", "goes on after"),
        ("stop-sequence strips-stop", "token-ledger", "has no end token"),
        ("tool stop-sequence strips-stop no-finish", "token-ledger", "has no end token"),
        ("stop-sequence hides-stop", "token-ledger", "`sampled_mask` hides"),
        ("per-token one-masked batch-mean", "advantage-replay", "has the advantage"),
        ("moved advantages-stay", "advantage-replay", "reaches the loss with the advantage"),
        ("moved moved-twice", "data-ledger", "trained on 2 times"),
    ],
)
def test_its_faulty_twin_is_rejected_at_the_right_gate(tmp_path, features, gate, cause):
    checked = check_loop(tmp_path, features, waivers=Waivers(quick=True))
    checked.assert_rejected(gate, cause)
    assert checked.judgement.failures[0].gate == gate


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (("logprobs=drawn", "finish=['done'] * 32"), "Choose from stop, length, abort"),
        (("logprobs=drawn", "sampled_mask=[[True] * 7] * 32"), "`sampled_mask` must hold one value for each token"),
        (("advantages=advantages)", "position_ids=mask)"), "`position_ids` has the shape [32, 6]"),
        (("advantages=advantages)", "advantages=advantages[1:])"), "one for each of the 32 sequences"),
        (('"stop_tokens": [0]', '"stop_sequences": ["stop"]'), "`stop_sequences` holds 'stop'"),
    ],
)
def test_a_new_keyword_that_does_not_fit_gets_a_clear_message(tmp_path, edit, said):
    assert said in check_example(tmp_path, edit).broke_off
