"""Brings the events of a long TRL job into the short run, so that an update after each is judged."""

import math
from dataclasses import dataclass, field
from typing import Any

from rlqual.capture import splits
from rlqual.evidence import declaration as names

BY_METRIC = ("reduce_lr_on_plateau", "greedy")  # schedules
LONG_JOB = 50  # updates; a shorter job keeps its own rewards and rates


@dataclass
class Events:
    after: dict[str, list[int]] = field(default_factory=dict)  # as `Declaration.events`
    evaluations: list[int] = field(default_factory=list)  # the updates that one is made to follow
    sync_steps: int | None = None  # how often the KL reference is synced, where that is sooner than in the job
    flat_update: int | None = None  # whose rewards are all set to 0
    skipped_steps: tuple[int, int] | None = None  # as in `DeclaredOptimizer`
    notes: list[str] = field(default_factory=list)


def bring_forward(
    config: Any, job: splits.Schedule, run: splits.Schedule, updates: int, split_after: int, has_own_scheduler: bool
) -> Events:
    """What changes the job's numbers most comes after the checkpoint."""
    events, late = Events(), split_after + 1
    has_room, is_long = late < updates, job.updates > LONG_JOB
    events.after = splits.epoch_events(job, run, job.has_short_update) | {names.NO_SIGNAL: []}
    if job.checkpoints:
        events.after[names.SAVE] = [split_after]

    if 0 < (every := interval(config.eval_strategy, config.eval_steps, job)) < job.updates:
        every = run.epoch_updates if config.eval_strategy == "epoch" else every
        delay = (config.eval_delay or 0) * (run.epoch_updates if config.eval_strategy == "epoch" else 1)
        own = [at for at in range(every, updates, every) if at >= delay]
        sides = {1: any(at <= split_after for at in own), late: any(at >= late for at in own) or not has_room}
        events.evaluations = [update for update, is_met in sides.items() if not is_met]
        events.after[names.EVALUATION] = sorted(own + events.evaluations)

    if config.sync_ref_model and config.beta and (every := int(config.ref_model_sync_steps)) < job.updates:
        wanted = split_after if sync_before_a_checkpoint(config, job) else late
        if every > wanted:
            events.sync_steps = wanted
            events.notes.append(f"The KL reference is synced every {wanted} updates, not every {every}.")
        events.after[names.SYNC] = [min(every, wanted)]

    if 0 < (warmup := warmup_of(config, job)) < job.updates - 1 and not has_own_scheduler:
        events.after[names.WARMUP_END] = [warmup]
        if warmup >= updates - 1 and is_long and has_room:
            events.skipped_steps, events.after[names.WARMUP_END] = (late, warmup - split_after), [late]
            events.notes.append(f"After update {late} the schedule skips ahead, past its {warmup} steps of warm-up.")

    if is_long and has_room and job.update_parts % job.rollout_parts == 0:
        events.flat_update = late
        events.notes.append(
            f"If there was a signal before, update {late} gets equal rewards, as some of the job's will."
        )
    return events


def interval(strategy: Any, steps: float | None, job: splits.Schedule) -> int:
    """In updates, as Trainer reads it; 0 for never."""
    if strategy == "epoch":
        return job.epoch_updates
    return 0 if strategy == "no" or not steps else math.ceil(steps * job.updates if steps < 1 else steps)


def warmup_of(config: Any, job: splits.Schedule) -> int:
    return (
        0 if config.lr_scheduler_type.value in ("constant", *BY_METRIC) else int(config.get_warmup_steps(job.updates))
    )


def sync_before_a_checkpoint(config: Any, job: splits.Schedule) -> int:
    """The update of the reference's first sync, or 0 if no restart can follow one."""
    last = job.checkpoints[-1] if job.checkpoints else job.updates - 1
    return int(config.ref_model_sync_steps) if config.sync_ref_model and config.ref_model_sync_steps <= last else 0
