import dataclasses
import math
from collections import Counter

import pytest
import torch

from rlqual.errors import RlqualError
from rlqual.models.forward import PLAIN_ATTENTION, forward_loops
from rlqual.trainer import sampler
from rlqual.trainer.sampler import NextToken, SamplerSettings, generate
from tests.models.zoo import loaded

PROMPTS = [[0, 20, 21, 22, 23, 24, 25]] * 5 + [[0, 30]] * 4
SETTINGS = SamplerSettings(max_new_tokens=8, stop_tokens=tuple(range(1, 112, 9)), temperature=0.7)
CHANCES = torch.tensor([[0.1, 0.4, 0.05, 0.25, 0.2]])
OTHERS = ("bloom", "gpt_neox", "gemma3_text", "mamba", "lfm2")
LOOPED = [("tiny", 4), ("gpt2", 3), ("gemma3_text", 2), ("tiny-ouro", 2), ("tiny-hrm", 3)]


def assert_agrees_with_the_full_forward(model, generations, settings):
    for done in generations:
        logits = forward_loops(model, torch.tensor([done.tokens[:-1].tolist()])).logits[0][0]
        logprobs = (logits[-len(done.sampled) :] / settings.temperature).log_softmax(-1)
        assert done.logprobs == pytest.approx(
            logprobs[range(len(done.sampled)), done.completion.tolist()].tolist(), abs=2e-4
        )


@pytest.mark.parametrize(("name", "loops"), [(name, None) for name in PLAIN_ATTENTION + OTHERS] + LOOPED)
def test_cached_decoding_equals_the_full_forward(name, loops):
    model = loaded(name, loops)
    generations = generate(model, PROMPTS, range(9), SETTINGS)
    assert len({len(done.sampled) for done in generations}) > 1
    assert_agrees_with_the_full_forward(model, generations, SETTINGS)
    for done in generations:
        assert not set(done.completion.tolist()[:-1]) & set(SETTINGS.stop_tokens)
        assert (done.finish == "stop") == (done.completion.tolist()[-1] in SETTINGS.stop_tokens)
        assert done.finish == "stop" or len(done.sampled) == 8


def test_rows_that_part_late_outgrow_the_cache_and_still_agree():
    model, settings = loaded("tiny"), SamplerSettings(max_new_tokens=80, stop_tokens=(), temperature=0.3)
    assert_agrees_with_the_full_forward(model, generate(model, PROMPTS, range(9), settings), settings)


def test_a_sample_depends_on_its_own_stream_alone(monkeypatch):
    model, untouched = loaded("tiny"), torch.get_rng_state()
    together = [done.completion.tolist() for done in generate(model, PROMPTS, range(9), SETTINGS)]
    monkeypatch.setattr(sampler, "_MOST_ROWS", 2)
    apart = [done.completion.tolist() for done in generate(model, PROMPTS[::-1], range(8, -1, -1), SETTINGS)]
    assert together == apart[::-1]
    assert len(set(map(tuple, together))) > 5
    assert torch.equal(torch.get_rng_state(), untouched)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, {0: 0.1, 1: 0.4, 2: 0.05, 3: 0.25, 4: 0.2}),
        ({"top_k": 2}, {1: 40 / 65, 3: 25 / 65}),
        ({"top_p": 0.7}, {1: 40 / 85, 3: 25 / 85, 4: 20 / 85}),
        ({"top_k": 3, "top_p": 0.7}, {1: 40 / 65, 3: 25 / 65}),  # top-p acts on what top-k left
        ({"top_p": 0.01}, {1: 1.0}),
        ({"top_k": 99}, {0: 0.1, 1: 0.4, 2: 0.05, 3: 0.25, 4: 0.2}),
    ],
)
def test_tokens_are_drawn_as_often_as_their_recorded_probabilities_say(filters, expected):
    choices = NextToken(0.7 * CHANCES.log(), dataclasses.replace(SETTINGS, **filters))
    tokens, logprobs = choices.draw([0] * 1000, [step / 1000 for step in range(1000)])
    assert {token: count / 1000 for token, count in Counter(tokens).items()} == pytest.approx(expected, abs=2e-3)
    assert dict(zip(tokens, map(math.exp, logprobs), strict=True)) == pytest.approx(expected, abs=1e-6)
    head = choices.heads(5)[0]
    assert dict(zip(head.ids, map(math.exp, head.logprobs), strict=True)) == pytest.approx(expected, abs=1e-6)


def test_top_p_reaches_far_into_a_flat_vocabulary():
    choices = NextToken(torch.zeros(1, 5000), dataclasses.replace(SETTINGS, top_p=0.4999))
    assert len(choices.heads(1)[0].support) == 2500


def test_non_finite_logits_are_an_error():
    with pytest.raises(RlqualError, match="logits are not finite"):
        NextToken(torch.tensor([[0.0, 1.0], [0.0, math.inf]]), SETTINGS)
