"""The fast path gives the plain path's numbers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.evidence.trajectories import Trajectory
from rlqual.models.forward import PLAIN_ATTENTION, has_plain_attention
from rlqual.trainer import logprobs
from rlqual.trainer.batches import cheapest_layout, pad_samples
from rlqual.trainer.logprobs import Scoring, score_tokens
from tests.models.zoo import loaded

ROWS = [([0, 9, 8], [5, 6, 1]), ([0, 9, 8], [5, 7, 7, 7]), ([0, 9, 8], [5, 6, 1]), ([0, 9], [8, 1]), ([4], [1])]


def batch_of(rows):
    samples = [Trajectory.of(prompt, tokens) for prompt, tokens in rows]
    return pad_samples([prompt for prompt, _ in rows], samples, pad=1, mask_truncated=False, device=torch.device("cpu"))


def assert_paths_agree(model):
    batch, results = batch_of(ROWS), []
    for fast in (False, True):
        model.zero_grad()
        scores = score_tokens(model, batch, Scoring(0.8, fast=fast, every_loop=True, entropy=True))
        parts = (scores.logprobs, scores.entropy, scores.exit_gates)
        values = torch.cat([part[..., batch.loss_mask].flatten() for part in parts if part is not None])
        (values * torch.linspace(-1, 1, len(values))).sum().backward()
        results.append((values, torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])))
    for plain, fast in zip(*results, strict=True):
        assert (plain - fast).norm() < 2e-5 * plain.norm()


def test_rows_are_padded_outwards_and_the_end_token_is_trained():
    batch = batch_of([([0, 9, 8], [5, 1]), ([4], [1])])
    assert batch.input_ids.tolist() == [[0, 9, 8, 5, 1], [1, 1, 4, 1, 1]]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 1, 1], [0, 0, 1, 1, 0]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4], [0, 0, 0, 1, 1]]
    assert batch.loss_mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(("name", "loops"), [(name, None) for name in PLAIN_ATTENTION] + [("tiny", 3), ("gpt2", 2)])
def test_the_tree_gives_the_padded_scores_and_gradient(name, loops):
    model = loaded(name, loops)
    assert has_plain_attention(model)
    assert_paths_agree(model)


def test_so_do_large_linear_layers_and_a_chunked_head(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 4 * 300)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 4 * 300)
    assert_paths_agree(
        loaded("llama", 2, hidden_size=256, intermediate_size=256, vocab_size=300, initializer_range=0.05)
    )


def test_a_sliding_window_takes_the_plain_path():
    model = loaded("mistral", sliding_window=2)
    assert not has_plain_attention(model)
    assert_paths_agree(model)


def test_a_shared_prefix_is_computed_once_and_long_unshared_rows_stay_padded():
    assert cheapest_layout(batch_of(ROWS), 32, torch.float32).input_ids.tolist() == [[0, 9, 8, 5, 6, 7, 7, 4]]
    unshared = batch_of([([0], [row] * 400) for row in range(8)])
    assert cheapest_layout(unshared, 32, torch.float32).input_ids is unshared.input_ids


few_tokens = st.lists(st.integers(0, 2), min_size=1, max_size=5)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(few_tokens, few_tokens), min_size=1, max_size=6))
def test_each_token_is_predicted_from_its_own_past_and_nothing_else(rows):
    layout = cheapest_layout(batch_of(rows), 32, torch.float32)
    for (prompt, tokens), sources in zip(rows, layout.source, strict=True):
        for count, source in enumerate(sources[: len(tokens)]):
            seen = layout.attention_mask[0, 0, layout.keep[source]] == 0
            assert layout.input_ids[0, seen].tolist() == prompt + tokens[:count]
            assert layout.position_ids[0, seen].tolist() == list(range(len(prompt) + count))
