"""Lifts version 1, which kept per-token values as JSON lists inside its rollouts and updates."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlqual.evidence.declaration import LOOP, settings_of
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.records import Start
from rlqual.evidence.views import ArmEvidence

Document = dict[str, Any]


def source_of(folder: WorkerFolder, name: str) -> tuple[str, Callable[[Document], Any] | None]:
    """The record that holds today's record `name` in this folder, and what lifts it."""
    sources = {
        "trajectories": ("rollout", _each("samples", trajectory)),
        "pieces": ("rollout", _pieces),
        "segments": ("update", _each("rows", _segment)),
        "rescored": ("witness-rewards", None),
        "replayed-rollout": ("witness-rollout", None),  # taken on the live model, by the trainer's own process
        "replayed-update": ("witness-update", None),
        "row-gradients": ("witness-update", None),
    }
    is_old = name in sources and not any(folder.path.glob(f"{name}*"))
    return sources[name] if is_old and not folder.indices("trajectories") else (name, None)


def trajectory(sample: Document) -> Document:
    prompt, tokens = sample["prompt_tokens"], sample["prompt_tokens"] + sample["tokens"]
    flat = {"tokens": tokens, "prompt_length": len(prompt), "sampled": list(range(len(prompt), len(tokens)))}
    for name, unused in (("candidate_ids", -1), ("candidate_logprobs", "-inf")):
        if heads := sample.get(name):
            slots = max(map(len, heads))
            flat[name] = [head + [unused] * (slots - len(head)) for head in heads]
    return sample | flat


def _segment(row: Document) -> Document:
    return row | {"column": row.get("left_padding", 0)}


def _pieces(rollout: Document) -> dict[str, str]:
    pairs = _each("samples", lambda sample: dict(zip(sample["tokens"], sample.get("pieces") or [], strict=False)))
    return {str(token): piece for own in pairs(rollout) for token, piece in own.items()}


def _each(key: str, lift: Callable[[Document], Any]) -> Callable[[Document], list[Any]]:
    def lift_all(document: Document) -> list[Any]:
        try:
            return [lift(item) for item in document[key]]
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"`{key}` is missing or malformed ({error})") from error

    return lift_all


def add_left_out(arm: ArmEvidence, recipe: dict[str, Any] | None) -> None:
    """Version 1 did not write down which keys and keywords the user left out, but its records imply them."""
    declared = arm.plan.declared
    if declared and not declared.left_out and _without_replay(recipe, arm.name):
        arm.plan = replace(arm.plan, declared=replace(declared, left_out=["training.replay"]))
    for worker in (worker for phase in arm.phases for worker in phase.workers):
        start = worker.start
        if start and start.declared.trainer == LOOP and not start.declared.left_out:
            worker.start = replace(start, declared=replace(start.declared, left_out=_left_out(arm, start), absent={}))


def _without_replay(recipe: Any, arm: str) -> bool:
    try:
        return recipe["arms"][arm]["training"]["replay"] is False
    except (LookupError, TypeError):
        return False


def _left_out(arm: ArmEvidence, start: Start) -> list[str]:
    given = {
        "rows=": "data" in start.inputs.hashes,
        "encode=": start.inputs.prompt_tokens,
        "export=": any(worker.export for worker in arm.resume.workers),
        "reward=": "reward-replay" not in start.declared.absent,
    }
    keys = [key for key, value in settings_of(start.declared).items() if value is None]
    return keys + [keyword for keyword, shows in given.items() if not shows]
