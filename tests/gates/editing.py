"""Changes to evidence in memory."""

from dataclasses import replace

import numpy as np

from rlqual.evidence.arrays import floats, integers
from rlqual.evidence.trajectories import Trajectory


def with_changes(record, changes):
    """Lists become arrays, as evidence holds them."""
    arrays = {
        name: (integers if name in ("tokens", "sampled", "trained") else floats)(value)
        for name, value in changes.items()
        if isinstance(value, list | np.ndarray)
    }
    return replace(record, **changes | arrays)


def edit_samples(phase, change, only=None):
    for worker in phase.workers:
        for index, samples in worker.trajectories.items():
            if only in (None, index):
                worker.trajectories[index] = [with_changes(sample, change(sample)) for sample in samples]


def edit_update(phase, index, rows=lambda row: {}, tensors=lambda tensor: {}):
    for worker in phase.workers:
        worker.segments[index] = [with_changes(segment, rows(segment)) for segment in worker.segments[index]]
        changed = [replace(tensor, **tensors(tensor)) for tensor in worker.updates[index].tensors]
        edit_record(worker.updates, index, tensors=changed)


def as_tokens(prompt, completion):
    """The changes that give a sample these tokens."""
    flat = Trajectory.of(prompt, completion)
    return {"tokens": flat.tokens, "prompt_length": flat.prompt_length, "sampled": flat.sampled}


def edit_record(records, key, **changes):
    records[key] = replace(records[key], **changes)


def declare(arm, **changes):
    """A dict changes keys of that section."""
    declared = arm.declared
    for name, change in changes.items():
        value = replace(getattr(declared, name), **change) if isinstance(change, dict) else change
        declared = replace(declared, **{name: value})
    arm.plan = replace(arm.plan, declared=declared)
