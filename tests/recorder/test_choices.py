"""Choosing a split, and matching rows to samples."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.capture.ledger import as_segment, pair_up
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.prompts import name_of, variations
from rlqual.capture.splits import Kind, Schedule
from rlqual.evidence.arrays import integers
from rlqual.evidence.trajectories import Trajectory


@pytest.mark.parametrize(
    ("schedule", "kind", "split"),
    [
        (Schedule(1000, range(500, 1000, 500), 1000), Kind(), 2),
        (Schedule(12, range(4, 12, 4), 4), Kind(past_epoch=True, at_epoch_end=True), 4),
        (Schedule(12, range(5, 12, 5), 4), Kind(past_epoch=True), 5),
        (Schedule(100, range(10, 100, 10), None, 8, 2), Kind(inside_rollout=True), 2),
        (Schedule(100, range(20, 100, 20), None, 8, 2), Kind(), 4),
        (Schedule(12, range(5, 12, 5), 2, 2, 1), Kind(past_epoch=True, inside_rollout=True), 5),
        (Schedule(4, range(0), 2), Kind(), 1),
    ],
)
def test_the_split_is_of_the_hardest_kind_that_the_job_writes(schedule, kind, split):
    assert schedule.hardest() == kind
    assert schedule.split_like(kind) == split


@settings(derandomize=True)
@given(st.integers(2, 60), st.integers(1, 30), st.integers(1, 9), st.integers(1, 6), st.integers(1, 6))
def test_a_split_is_no_easier_than_any_checkpoint_of_the_job(updates, every, rollouts, rollout_parts, update_parts):
    job = Schedule(updates, range(every, updates, every), rollouts, rollout_parts, update_parts)
    split = job.split_like(job.hardest())
    assert 1 <= split < updates
    if any(job.kind_of(update) == job.hardest() for update in range(1, updates)):
        for update in job.checkpoints:
            assert job.kind_of(split).inside_rollout >= job.kind_of(update).inside_rollout
            assert job.kind_of(split).past_epoch >= job.kind_of(update).past_epoch


@settings(derandomize=True)
@given(st.lists(st.lists(st.integers(1, 2), max_size=3), min_size=1, max_size=10), st.randoms())
def test_shuffled_and_padded_rows_use_each_sample_once_however_alike_they_are(completions, random):
    known = [segment(at, [*tokens, 0]) for at, tokens in enumerate(completions)]
    rows = [replace(one, tokens=integers([*one.tokens, 0, 0])) for one in random.sample(known, len(known))]
    found = [sample for sample, is_same in pair_up(rows, known) if is_same]
    assert sorted(found) == list(range(len(known)))
    assert [known[sample].trained.tolist() for sample in found] == [row.trained.tolist() for row in rows]


def test_a_changed_row_takes_no_sample_from_an_intact_one():
    known = [segment(0, [1, 2]), segment(1, [3, 4])]
    assert pair_up([segment(-1, [1, 7]), known[0]], known) == [(1, False), (0, True)]


@settings(derandomize=True)
@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), min_size=1, max_size=5), st.integers(0, 2))
def test_a_packed_row_comes_apart_into_its_trajectories(completions, padding):
    cells = [(token, at, at > 0) for tokens in completions for at, token in enumerate([9, *tokens])]
    ids, positions, kept = torch.tensor([[(0, 0, 0)] * padding + cells]).unbind(-1)
    found = MicroBatch(ids, kept[:, 1:], ids[:, 1:] / 10, attention_mask=ids > 0, position_ids=positions).segments()
    assert [one.tokens[one.trained].tolist() for one in found] == completions
    assert [(10 * one.logprobs).round().tolist() for one in found] == completions


def segment(number, completion):
    return as_segment(Trajectory.of([9], completion), 1, number)


def test_a_row_trained_twice_is_counted_twice():
    known = [segment(0, [1]), segment(1, [2])]
    assert pair_up([known[0], known[0]], known) == [(0, True), (0, True)]


def test_variations_are_none_of_the_trained_prompts():
    trained = {"a": [1], "b": [1, 1], "c": [1, 2, 1]}
    assert sorted(variations(trained).values()) == [[1, 1, 1], [1, 2, 1, 1]]


def test_a_rows_name_does_not_depend_on_where_it_lies_in_memory():
    class Row:
        def __init__(self, text):
            self.text = text

    assert name_of(Row("a")) == name_of(Row("a")) != name_of(Row("b"))
