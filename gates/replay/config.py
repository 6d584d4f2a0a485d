"""effective-config: what workers read back from their live objects is what was declared."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from rlqual.evidence.codec import to_json
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import Update
from rlqual.gates.case import Case, Failed, Place, Unmeasured

_NONE_MEANS_OFF = ("optimizer.clip_norm", "objective.dual_clip", "objective.score_centering")
_HOLDERS = {
    "model": "the model has",
    "sampling": "the sampler used",
    "objective": "the loss has",
    "reward": "the scorer has",
}
_MEANINGS = {"optimizer.eps": " (Adam's epsilon)", "reward.shaping": " (the length reward)"}


def effective_config(case: Case) -> None:
    declared = _declared_settings(case.declared)
    compared = set()
    for place, key, live, expected in _readings(case, declared):
        if expected is None and key not in _NONE_MEANS_OFF:
            continue
        compared.add(key)
        if not _same(key, live, expected):
            holder = _HOLDERS.get(key.partition(".")[0], "the live optimizer has")
            raise Failed(
                place,
                f"{key}{_MEANINGS.get(key, '')}: declared {expected}, but {holder} {live}",
                "Follow the setting from the configuration to this object: a default or a stored value overrides it.",
                key,
            )
    if not compared:
        raise Unmeasured("no worker read its settings back")
    case.measured.update(settings=len(compared), mismatches=0)
    for section, holder in (("sampling", "sampler"), ("objective", "loss")):
        if not any(key.startswith(section) for key in compared):
            case.did_not_arise(f"the {holder}'s own settings: they were not read back")


def _declared_settings(declared: Declaration) -> dict[str, Any]:
    sections = {key.name: to_json(getattr(declared, key.name)) for key in dataclasses.fields(declared)}
    return {
        f"{name}.{key}": value
        for name, keys in sections.items()
        if isinstance(keys, dict)
        for key, value in keys.items()
    }


def _readings(case: Case, declared: dict[str, Any]) -> Iterator[tuple[Place, str, Any, Any]]:
    for phase in case.arm.phases:
        for worker in phase.workers:
            whose = f"worker {worker.rank}"
            reported = [(Place(phase.name, 0, whose), worker.start.settings)] if worker.start else []
            for rollout in worker.rollouts.values():
                place = Place(phase.name, rollout.after_update + 1, f"rollout {rollout.index}, {whose}")
                reported.append((place, rollout.sampler.settings if rollout.sampler else {}))
            for place, settings in reported:
                yield from ((place, key, live, declared[key]) for key, live in settings.items() if key in declared)
            for update in worker.updates.values():
                for key, live, expected, tensor in _step_readings(update, case.declared):
                    label = ", ".join(filter(None, [f"update {update.index}", whose, tensor]))
                    yield Place(phase.name, update.index, label), key, live, expected


def _step_readings(update: Update, declared: Declaration) -> Iterator[tuple[str, Any, Any, str]]:
    optimizer, undecayed = declared.optimizer, set(declared.optimizer.undecayed)
    if update.forward_dtype:
        yield "model.dtype", update.forward_dtype, declared.model.dtype, ""
    if update.dropout_active:
        yield "model.dropout", True, declared.model.dropout, ""
    for tensor in update.tensors:
        decay = 0.0 if tensor.name in undecayed else optimizer.weight_decay
        for key, live, expected in (
            ("betas", tensor.betas, optimizer.betas),
            ("eps", tensor.eps, optimizer.eps),
            ("weight_decay", tensor.weight_decay, decay),
        ):
            if live is not None and tensor.trainable:
                yield f"optimizer.{key}", live, expected, tensor.name


def _same(key: str, live: Any, expected: Any) -> bool:
    if isinstance(live, list | tuple) and isinstance(expected, list | tuple):
        if key == "sampling.stop_tokens":
            return set(map(str, live)) == set(map(str, expected))
        return len(live) == len(expected) and all(_same(key, a, b) for a, b in zip(live, expected, strict=True))
    if isinstance(live, float | int) and isinstance(expected, float):
        return math.isclose(live, expected, rel_tol=1e-6)  # a value may have passed through float32
    if key == "reward.shaping" and isinstance(live, str):
        return bool(json.loads(live) == json.loads(expected))
    return bool(live == expected)
