import math

import pytest

from rlqual.gates.divergence.difference import Excuse
from rlqual.gates.divergence.walk import Walk
from rlqual.gates.judgement import judge_gate
from tests.gates.editing import edit_samples


def reverse_rows(phase):
    segments = phase.workers[0].segments
    segments[3] = segments[3][::-1]


def move_rewards_by_one_bit(phase):
    edit_samples(phase, lambda sample: {"reward": math.nextafter(sample.reward, 2)} if sample.reward else {})


@pytest.mark.parametrize(
    ("edit", "topic", "excuse"),
    [(reverse_rows, "rows", Excuse.LAYOUT), (move_rewards_by_one_bit, "rewards", Excuse.ROUNDING)],
)
def test_what_graddiff_excuses_still_fails_a_recorded_resume(arm, edit, topic, excuse):
    edit(arm.resume)
    first = next(found for item in Walk(*arm.timelines) for found in item.differences)
    assert (first.update, first.topic, first.excuse) == (3, topic, excuse)
    result = judge_gate(arm, "resume-recovery")
    assert (result.status, result.topics) == ("fail", [topic])
