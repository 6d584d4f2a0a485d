"""Changes to evidence in memory."""

from dataclasses import replace


def edit_samples(phase, change, only=None):
    for worker in phase.workers:
        for index, rollout in worker.rollouts.items():
            if only in (None, index):
                worker.rollouts[index] = replace(rollout, samples=[replace(s, **change(s)) for s in rollout.samples])


def edit_update(phase, index, rows=lambda row: {}, tensors=lambda tensor: {}):
    for worker in phase.workers:
        update = worker.updates[index]
        worker.updates[index] = replace(
            update,
            rows=[replace(row, **rows(row)) for row in update.rows],
            tensors=[replace(tensor, **tensors(tensor)) for tensor in update.tensors],
        )


def edit_record(records, key, **changes):
    records[key] = replace(records[key], **changes)


def declare(arm, **changes):
    """A dict changes keys of that section."""
    declared = arm.declared
    for name, change in changes.items():
        value = replace(getattr(declared, name), **change) if isinstance(change, dict) else change
        declared = replace(declared, **{name: value})
    arm.plan = replace(arm.plan, declared=declared)
