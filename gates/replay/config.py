"""effective-config: what workers read back from their live objects is what was declared."""

import json
import math
from collections.abc import Iterator
from typing import Any

from rlqual.evidence import Update, WorkerEvidence
from rlqual.evidence.codec import to_json
from rlqual.evidence.declaration import EVALUATION, LOOP, NONE_MEANS_OFF, SAVE, Declaration, settings_of
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.phrases import some
from rlqual.gates.replay.tokens import has_turns

_HOLDERS = {
    "model": "the model has",
    "sampling": "the sampler used",
    "objective": "the loss has",
    "reward": "the scorer has",
}
_MEANINGS = {"optimizer.eps": " (Adam's epsilon)", "reward.shaping": " (the length reward)"}
_STOPS = ("sampling.stop_tokens", "sampling.stop_strings")
# Found though not declared, these change what is trained on, and are often a library's default or a slip.
_SUSPECT = (
    *("sampling.top_k", "sampling.top_p", "sampling.other_filters", "sampling.suppressed_tokens", "model.dropout"),
    *("objective.mask_truncated", "data.drops_flat_groups", "data.passes", "optimizer.undecayed"),
)


def effective_config(case: Case) -> None:
    declared, compared, seen = case.declared, set(), set()
    settings = to_json(settings_of(declared))
    for key, instead in declared.ignored.items():
        with case.check(key):
            cause = f"{key} is set, but the trainer never reads it"
            raise Failed(Place("continuous", 0, "the configuration"), cause, f"Set {instead} instead.")
    for place, key, live, expected in _readings(case, settings):
        seen.add(key)
        if key in declared.inferred or declared.omits(key) or (expected is None and key not in NONE_MEANS_OFF):
            case.measured.setdefault("inferred", {}).setdefault(key, to_json(live))
            continue
        compared.add(key)
        with case.check(key):
            _compare(case, place, key, live, expected)
    with case.check("dropout"):
        _require_lasting_dropout(case)
    for key in declared.inferred:
        case.infer(key, settings.get(key))
    _warn_of_undeclared(case, settings)
    case.measured.update(settings=len(compared), mismatches=len(case.mismatches))
    case.cover("settings", recorded=len(seen), compared=len(compared))
    if not compared:
        raise Unmeasured("no setting was both declared and read back", "declared=")
    _require_read_back(case)


def _compare(case: Case, place: Place, key: str, live: Any, expected: Any) -> None:
    if live is None and key not in NONE_MEANS_OFF:
        raise Unmeasured(f"{key} is declared, but could not be read back")
    if _same(key, live, expected) or (key == "optimizer.name" and _same_without_decay(case, live, expected)):
        return
    if key == "sampling.max_new_tokens" and live < expected and has_turns(case):
        return  # a turn's share of the whole completion
    holder = _HOLDERS.get(key.partition(".")[0], "the live optimizer has")
    advice = "Follow the setting from the configuration to this object: a default or a stored value overrides it."
    raise Failed(place, f"{key}{_MEANINGS.get(key, '')}: declared {expected}, but {holder} {live}", advice, key)


def _stops_that_turns_use(worker: WorkerEvidence, declared: dict[str, Any]) -> dict[str, Any]:
    """The declared ones, if it used each in some call. A turn may have its own, as one ends where it calls a tool."""
    calls = [call for rollout in worker.rollouts.values() if rollout.sampler for call in rollout.sampler.calls]
    used = {key: {stop for call in calls for stop in call.settings.get(key) or []} for key in _STOPS}
    return {key: declared[key] for key in _STOPS if declared[key] is not None and set(declared[key]) <= used[key]}


def _require_lasting_dropout(case: Case) -> None:
    """It need not draw in every pass, and may follow a schedule. But it must not end with an evaluation or a save."""
    drew = {step.index: any(share.dropout_active for share in step.shares) for step in case.continuous.steps}
    last = max((index for index in drew if drew[index]), default=None)
    later = [step for step in case.continuous.steps if last and step.index > last and step.segments]
    if not later or any(share.dropout_active is None for share in later[0].shares):
        return
    ends = f"dropout is active up to update {last}, and off from then on"
    if events := [name for name in (EVALUATION, SAVE) if last in case.declared.events.get(name, [])]:
        advice = "Put the model back in training mode afterwards."
        raise Failed(later[0], f"{ends}, after {' or '.join(events)}", advice, "model.dropout")
    case.warn("configuration", f"The {ends}. Is the model left in eval mode?")


def _same_without_decay(case: Case, live: Any, expected: Any) -> bool:
    """Adam and AdamW differ only in how they decay."""
    tensors = (tensor for _, step in case.all_steps() for share in step.shares for tensor in share.tensors)
    return live in ("adam", "adamw") and expected in ("adam", "adamw") and not any(t.weight_decay for t in tensors)


def _warn_of_undeclared(case: Case, settings: dict[str, Any]) -> None:
    usual = settings_of(Declaration(1, 1))
    for key in _SUSPECT:
        if key in case.declared.inferred and settings[key] != usual[key]:
            found = some(settings[key]) if isinstance(settings[key], list) else settings[key]
            case.warn("configuration", f"{key} is not declared, and the run shows {found}. Is that meant?")


def _require_read_back(case: Case) -> None:
    """A plain loop has no object that holds its loss's or its own sampler's settings; the replays judge those."""
    if case.declared.trainer == LOOP:
        case.did_not_arise("an object that holds the loss's settings")
        return
    for worker in case.arm.workers:
        if not (worker.start and any(key.startswith("objective.") for key in worker.start.settings)):
            case.could_not_look("the loss's own settings were not read back")
        for rollout in worker.rollouts.values():
            read_back = rollout.sampler and "sampling.temperature" in rollout.sampler.settings
            if worker.trajectories[rollout.index] and not read_back:
                case.could_not_look("the sampler's own settings were not read back")


def _readings(case: Case, declared: dict[str, Any]) -> Iterator[tuple[Place, str, Any, Any]]:
    """Each key with its live value, which is None if it could not be read, and its expected one."""
    for phase in case.arm.phases:
        for worker in phase.workers:
            reports = [(Place(phase.name, 0, f"worker {worker.rank}"), worker.start.settings)] if worker.start else []
            for rollout in worker.rollouts.values():
                place = Place(phase.name, rollout.after_update + 1, f"rollout {rollout.index}, worker {worker.rank}")
                reports += [(place, call.settings) for call in (rollout.sampler.calls if rollout.sampler else [])]
            met = _stops_that_turns_use(worker, declared) if has_turns(case) else {}
            for place, settings in reports:
                for key in filter(declared.__contains__, settings):
                    yield place, key, met.get(key, settings[key]), declared[key]
            for update in worker.updates.values():
                for key, live, expected, tensor in _step_readings(worker, update, case.declared):
                    label = ", ".join(filter(None, [f"update {update.index}", f"worker {worker.rank}", tensor]))
                    yield Place(phase.name, update.index, label), key, live, expected


def _step_readings(
    worker: WorkerEvidence, update: Update, declared: Declaration
) -> Iterator[tuple[str, Any, Any, str]]:
    optimizer, undecayed = declared.optimizer, set(declared.optimizer.undecayed)
    if worker.segments[update.index]:
        yield "model.dtype", update.forward_dtype, declared.model.dtype, ""
        if update.dropout_active is not False:  # dropout that is declared need not draw in every pass
            yield "model.dropout", update.dropout_active, declared.model.dropout, ""
    for tensor in update.tensors:
        if tensor.trainable and tensor.optimized and update.optimizer_steps:
            decay = 0.0 if tensor.name in undecayed else optimizer.weight_decay
            yield "optimizer.betas", tensor.betas, optimizer.betas, tensor.name
            yield "optimizer.eps", tensor.eps, optimizer.eps, tensor.name
            yield "optimizer.weight_decay", tensor.weight_decay, decay, tensor.name


def _same(key: str, live: Any, expected: Any) -> bool:
    if isinstance(live, list | tuple) and isinstance(expected, list | tuple):
        if key == "sampling.stop_tokens":
            return set(map(str, live)) == set(map(str, expected))
        return len(live) == len(expected) and all(_same(key, a, b) for a, b in zip(live, expected, strict=True))
    if isinstance(live, float | int) and isinstance(expected, float):
        return math.isclose(live, expected, rel_tol=1e-6)  # a value may have passed through float32
    if key == "reward.shaping" and live != expected:
        try:
            return bool(json.loads(live) == json.loads(expected))
        except (TypeError, ValueError):
            return False
    return bool(live == expected)
