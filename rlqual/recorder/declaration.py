"""Turns what a loop says about itself into a Declaration."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rlqual.capture import splits
from rlqual.capture.session import Options
from rlqual.errors import RecorderError
from rlqual.evidence import declaration as names
from rlqual.evidence.codec import from_json
from rlqual.evidence.declaration import NONE_MEANS_OFF, SECTIONS, Declaration, DeclaredData, settings_of
from rlqual.reference.advantages import BASELINES, DEVIATIONS
from rlqual.reference.aggregation import AGGREGATIONS
from rlqual.reference.token_loss import KL_ESTIMATORS, RATIO_LEVELS
from rlqual.text import suggest

_TRAINING = ("training.updates", "training.checkpoint_every", "training.eval_every")
_CHOICES = {
    "data.epoch_end": ("wrap", "drop", "short"),
    "data.filter_on": ("reward", "raw_reward"),
    "objective.entropy_aggregation": AGGREGATIONS,
    "objective.aggregation": (*AGGREGATIONS, "sample_sum"),
    "objective.ratio_level": RATIO_LEVELS,
    "objective.off_policy_from": ("old", "sampler"),
    "objective.baseline": tuple(BASELINES),
    "objective.std": tuple(DEVIATIONS),
    "objective.kl_estimator": tuple(KL_ESTIMATORS),
    "optimizer.schedule": ("constant", "linear", "cosine"),
}
_NONE_IS_A_CHOICE = (*_CHOICES, *NONE_MEANS_OFF, "objective.name", "objective.estimator", "objective.kl_beta")
_NOT_THE_USERS: tuple[str, ...] = ("data.prompt_ids", "data.evaluation_overlap", "optimizer.skipped_steps")
# These need evidence that the recorder does not take.
_NOT_THE_USERS += (
    *("model.sharding", "sampling.stop_strings", "sampling.raw_logprobs", "reward.model_dtype"),
    *("objective.top_entropy_quantile", "objective.renormalised", "objective.normalize_each_reward"),
    *("objective.kl_in_reward", "objective.reward_kl_estimator"),
    *("data.rows_in_any_order", "sampling.logprobs_before_filter"),
)
_KEYS = [key for key in settings_of(Declaration(0, 0)) if key not in _NOT_THE_USERS]


def declare(given: Mapping[str, Any], prompt_ids: list[str] | None, options: Options, scheduled: bool) -> Declaration:
    """`scheduled` says that the loop has a scheduler, so that an undeclared schedule is unknown, not constant."""
    flat = dict(_flattened(given))
    _check(flat)
    flat = {key: value for key, value in flat.items() if value is not None or key in _NONE_IS_A_CHOICE}
    total, every, evaluates = (flat.pop(key, None) for key in _TRAINING)
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    sections["data"]["prompt_ids"] = prompt_ids
    sections["optimizer"] = {"schedule": None if scheduled else "constant", "schedule_updates": total}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    try:
        declared = from_json({"updates": 0, "split_after": 0, **sections}, Declaration)
    except ValueError as error:
        raise RecorderError(f"recorder.start: in `declared`, {error}.") from None
    if declared.optimizer.schedule in ("linear", "cosine") and not declared.optimizer.schedule_updates:
        raise RecorderError("recorder.start: a decaying schedule needs its length. Declare `training.updates`.")

    schedule = _schedule(declared.data, total or sys.maxsize, every)
    splits.require_room(schedule, options)
    wanted = schedule.hardest()
    if schedule.epoch_updates > splits.SHORT_EPOCH:  # a loop's data cannot be cut from outside
        wanted = splits.Kind(inside_rollout=wanted.inside_rollout)
    split_after = options.split_after or schedule.split_like(wanted)
    rest = len(prompt_ids or []) % (declared.data.prompts_per_rollout or 1)
    events = splits.epoch_events(schedule, schedule, bool(rest) and declared.data.epoch_end == "short")
    warmup = declared.optimizer.warmup_updates
    firsts = {
        names.EVALUATION: evaluates,
        names.SYNC: declared.objective.reference_sync_every,
        names.WARMUP_END: warmup and warmup + 1,  # which still runs at the peak rate
    }
    events |= {name: [first] for name, first in firsts.items() if first and first < schedule.updates}
    events |= ({names.SAVE: [split_after]} if schedule.checkpoints else {}) | {names.NO_SIGNAL: []}
    # A loop that does not say how long it is may end before them.
    within_reach = (at + 1 for after in events.values() for at in after if total and at < splits.MOST_UPDATES)
    updates, split_after = splits.settle(schedule, options, split_after, max(within_reach, default=0))
    notes = splits.describe(schedule, schedule, updates, split_after)
    left_out = [key for key in _KEYS if key not in flat]
    declared = dataclasses.replace(declared, updates=updates, split_after=split_after, events=events)
    return dataclasses.replace(declared, notes=notes, left_out=left_out)


def _schedule(data: DeclaredData, total: int, every: int | None) -> splits.Schedule:
    rollouts = None
    if data.prompt_ids and data.prompts_per_rollout:
        whole, rest = divmod(len(data.prompt_ids), data.prompts_per_rollout)
        rollouts = whole + bool(rest and data.epoch_end != "drop")
    checkpoints = range(every, total, every) if every else range(0)
    return splits.Schedule(total, checkpoints, rollouts, data.updates_per_rollout)


def _flattened(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if not isinstance(given, Mapping):
        raise RecorderError('recorder.start: `declared` must be a dict, such as {"sampling.temperature": 0.9}.')
    for key, value in given.items():
        if "." not in str(key) and isinstance(value, Mapping):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield str(key), value


def _check(flat: dict[str, Any]) -> None:
    known = [*_KEYS, *_TRAINING]
    counts: tuple[str, ...] = (
        *_TRAINING,
        "data.updates_per_rollout",
        "data.prompts_per_rollout",
        "sampling.samples_per_prompt",
    )
    counts += ("objective.reference_sync_every",)
    for key, value in flat.items():
        if key not in known:
            raise RecorderError(f"recorder.start: `declared` has no key `{key}`.{suggest(key, known)}")
        if value is not None and value not in _CHOICES.get(key, [value]):
            raise RecorderError(
                f"recorder.start: `{key}` is {value!r}. Choose from {', '.join(_CHOICES[key])}, or None for any other."
            )
        if key in counts and value is not None and (type(value) is not int or value < 1):
            raise RecorderError(f"recorder.start: `{key}` is {value!r}, and must be a whole number above 0.")
        if key == "sampling.temperature" and value == 0:
            raise RecorderError("recorder.start: `sampling.temperature` must be above 0.")
