"""Which tokens of a conversation were sampled is read from the sampler's calls, whatever the trainer claims."""

import numpy as np
import pytest

from rlqual.capture.turns import follow_turns
from rlqual.evidence.trajectories import Trajectory


def conversation(random):
    """Its prompt, its completion, which of that was drawn, and the calls that drew it."""
    prompt, completion, is_drawn, calls = [1, 2], [], [], []
    for turn in range(random.integers(1, 4)):
        result, span = (random.integers(3, 1000, size).tolist() for size in (2 * bool(turn), random.integers(1, 5)))
        calls.append(Trajectory.of(prompt + completion + result, span, logprobs=-random.random(len(span))))
        completion += result + span
        is_drawn += [False] * len(result) + [True] * len(span)
    return prompt, completion, is_drawn, calls


@pytest.mark.parametrize("seed", range(20))
def test_tool_results_are_told_from_draws_in_calls_of_any_order(seed):
    random = np.random.default_rng(seed)
    talks = [conversation(random) for _ in range(4)]
    calls = [call for talk in talks for call in talk[3]]
    claims = [Trajectory.of(prompt, completion) for prompt, completion, _, _ in talks]
    found = follow_turns(claims, [calls[at] for at in random.permutation(len(calls))])
    for sample, (prompt, _, is_drawn, own) in zip(found, talks, strict=True):
        assert sample.sampled.tolist() == (len(prompt) + np.flatnonzero(is_drawn)).tolist()
        assert sample.logprobs.tolist() == np.concatenate([call.logprobs for call in own]).tolist()
