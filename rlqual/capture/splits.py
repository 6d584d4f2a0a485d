"""Where to split a short run, so that its checkpoint is of the hardest kind that the real job will write."""

import itertools
from dataclasses import dataclass

from rlqual.capture.session import Options
from rlqual.errors import RecorderError
from rlqual.evidence.declaration import EPOCH_END, SHORT_BATCH

DEFAULT_UPDATES = 4
MOST_UPDATES = 8  # to which a run is lengthened, to meet an event
SHORT_EPOCH = 6  # updates; a check runs through an epoch of this length as it is
_SEARCHED = 10_000


@dataclass(frozen=True)
class Kind:
    past_epoch: bool = False
    at_epoch_end: bool = False
    inside_rollout: bool = False

    def __str__(self) -> str:
        epoch = "at the end of an epoch" if self.at_epoch_end else "past the first epoch"
        rollout = "inside a rollout batch" if self.inside_rollout else "between rollout batches"
        return f"{rollout}, {epoch}" if self.past_epoch else rollout


@dataclass(frozen=True)
class Schedule:
    """The real job."""

    updates: int
    checkpoints: range  # the updates after which it saves, and has more to do
    rollouts_per_epoch: int | None = None
    rollout_parts: int = 1  # micro-batches, with every pass counted
    update_parts: int = 1

    @property
    def epoch_updates(self) -> int:
        if not self.rollouts_per_epoch:
            return self.updates
        return -(-self.rollouts_per_epoch * self.rollout_parts // self.update_parts)

    @property
    def has_short_update(self) -> bool:
        """At the end of an epoch."""
        return bool((self.rollouts_per_epoch or 0) * self.rollout_parts % self.update_parts)

    def kind_of(self, update: int) -> Kind:
        epoch, within = divmod(update, self.epoch_updates)
        return Kind(epoch > 0, within == 0, within * self.update_parts % self.rollout_parts != 0)

    def hardest(self) -> Kind:
        kinds = {self.kind_of(update) for update in (*self.checkpoints[:_SEARCHED], *self.checkpoints[-_SEARCHED:])}
        inside = any(kind.inside_rollout for kind in kinds)
        at_end = not inside and any(kind.at_epoch_end for kind in kinds)
        return Kind(any(kind.past_epoch for kind in kinds), at_end, inside)

    def split_like(self, wanted: Kind, earliest: int = 2) -> int:
        """The first update that is of this kind, else the likest. Update 1 comes last: a warm-up gives it no rate."""

        def unlikeness(update: int) -> tuple[bool, bool, bool]:
            kind = self.kind_of(update)
            return (
                kind.inside_rollout != wanted.inside_rollout,
                kind.past_epoch != wanted.past_epoch,
                kind.at_epoch_end != wanted.at_epoch_end,
            )

        later = range(earliest, min(self.updates, _SEARCHED))
        return min(itertools.chain(later, range(min(earliest, self.updates) - 1, 0, -1)), key=unlikeness)


def require_room(schedule: Schedule, options: Options) -> None:
    if schedule.updates < 2:
        raise RecorderError(f"the job has {schedule.updates} update, and a restart needs at least 2. Lengthen it.")
    if (options.updates or 0) > schedule.updates:
        raise RecorderError(f"--updates {options.updates}: the job has only {schedule.updates} updates. Ask for fewer.")
    if (options.split_after or 0) >= schedule.updates:
        raise RecorderError(
            f"--split-after {options.split_after}: the job has only {schedule.updates} updates, and one must follow "
            "the split. Choose an earlier one."
        )


def settle(schedule: Schedule, options: Options, split_after: int, updates: int = 0) -> tuple[int, int]:
    """The run's updates and its split, where the user's flags overrule the suggested ones."""
    split_after = options.split_after or split_after
    if options.updates and split_after >= options.updates:
        raise RecorderError(
            f"--updates {options.updates}: a checkpoint like the job's own comes after update {split_after}. "
            f"Allow at least {split_after + 1} updates, or choose the split with --split-after."
        )
    return options.updates or min(schedule.updates, max(DEFAULT_UPDATES, split_after + 1, updates)), split_after


def epoch_events(job: Schedule, short_run: Schedule, ends_short: bool) -> dict[str, list[int]]:
    if not job.rollouts_per_epoch:
        return {}
    events = {EPOCH_END: [short_run.epoch_updates]} if job.epoch_updates < job.updates else {}
    return events | (
        {SHORT_BATCH: [short_run.epoch_updates]} if ends_short and job.epoch_updates <= job.updates else {}
    )


def describe(schedule: Schedule, short_run: Schedule, updates: int, split_after: int) -> list[str]:
    """Notes for the report."""
    tested, hardest = short_run.kind_of(split_after), schedule.hardest()
    notes = [f"The check runs {updates} updates, and restarts after update {split_after}: {tested}."]
    if (hardest.past_epoch and not tested.past_epoch) or (hardest.inside_rollout and not tested.inside_rollout):
        notes.append(f"The job will also checkpoint {hardest}, which was not tested; --split-after chooses the update.")
    return notes
