"""Version 2 on disk: what is written comes back, and large records do not stay in memory."""

import gc
import json
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlqual.evidence import read_run, reader
from rlqual.evidence.codec import from_json, read_record, to_json, write_record
from rlqual.evidence.trajectories import Trajectory
from rlqual.gates.judgement import judge
from tests.support.evidence import Size, write_run
from tests.support.stored import stored_run

TOKENS = st.tuples(st.integers(0, 2**31 - 1), st.booleans(), st.floats(width=32))


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(TOKENS, max_size=6), max_size=4))
def test_trajectories_come_back_from_files_and_from_plain_json(tmp_path_factory, completions):
    samples = [Trajectory.of([7], *([token[part] for token in own] for part in range(3))) for own in completions]
    path = tmp_path_factory.mktemp("record") / "trajectories.json"
    write_record(path, samples)
    for again in (read_record(path, list[Trajectory]), from_json(to_json(samples), list[Trajectory])):
        assert to_json(again) == to_json(samples)
    for sample, own in zip(samples, completions, strict=True):
        drawn = [token for start, end in sample.spans for token in sample.tokens[start:end]]
        assert drawn == [token for token, is_drawn, _ in own if is_drawn]


def test_a_trained_token_takes_at_most_64_bytes(tmp_path):
    write_run(tmp_path, Size(length=500, stops=False, updates=1, restarts=False))
    files = [file for name in ("trajectories", "segments", "replayed-update") for file in tmp_path.rglob(f"{name}-*")]
    assert len(files) == 6
    assert sum(file.stat().st_size for file in files) <= 64 * 8 * 500


def test_large_records_are_judged_alike_and_only_the_last_stay_in_memory(tmp_path, monkeypatch):
    write_run(tmp_path, Size(prompts=1, updates=8))
    kept = judge(read_run(tmp_path))
    monkeypatch.setattr(reader, "LARGEST_KEPT", 0)
    run = read_run(tmp_path)
    assert judge(run).to_json() == kept.to_json()
    assert kept.verdict == "qualified"
    phase = run.arms[0].continuous
    segments = [weakref.ref(step.segments[0]) for step in phase.steps]
    samples = [weakref.ref(batch.samples[0]) for batch in phase.batches]
    gc.collect()
    assert [sum(ref() is not None for ref in refs) for refs in (segments, samples)] == [1, 2]


@pytest.mark.parametrize("kind", ["bfloat16", "trl-lora-dropout"])
def test_version_1_is_lifted_whole(kind):
    worker = read_run(stored_run(kind)).arms[0].continuous.workers[0]
    (folder,) = stored_run(kind).glob("evidence/*/continuous/rank-0")
    rollout, update = (json.loads((folder / f"{name}-0002.json").read_text()) for name in ("rollout", "update"))
    for old, new in zip(rollout["samples"], worker.trajectories[2], strict=True):
        assert (new.prompt.tolist(), new.tokens[new.sampled].tolist()) == (old["prompt_tokens"], old["tokens"])
        assert (new.id, new.reward, new.advantage, new.text) == (
            old["id"],
            old["reward"],
            old["advantage"],
            old["text"],
        )
        assert [worker.pieces[2][str(token)] for token in old["tokens"]] == old["pieces"]
        assert np.allclose(new.logprobs, old["logprobs"], rtol=1e-7, atol=0)
    for old, new in zip(update["rows"], worker.segments[2], strict=True):
        lifted = to_json(new) | {"left_padding": new.column}
        assert {name: lifted[name] for name in old} == old
