"""Rules that span several keys of an arm, or that a type cannot state."""

import re
from collections.abc import Iterator

from rlqual.gates.names import GATE_NAMES
from rlqual.recipe.schema import Arm
from rlqual.text import suggest

Problem = tuple[str, str]  # a dotted key, and the rest of a sentence about it

_SHA256 = re.compile(r"[0-9a-f]{64}")
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")


def problems(arm: Arm) -> Iterator[Problem]:
    training, objective = arm.training, arm.objective
    if training.split_after >= training.updates:
        yield (
            "training.split_after",
            f"must be below training.updates = {training.updates}, not {training.split_after}, "
            "so that an update follows the restart.",
        )
    if not all(0 <= beta < 1 for beta in arm.optimizer.betas):
        yield "optimizer.betas", f"must both be at least 0 and below 1, not {list(arm.optimizer.betas)}."
    if arm.model.loop_layers and not 0 <= arm.model.loop_layers[0] <= arm.model.loop_layers[1]:
        yield "model.loop_layers", "must be [first, last], counted from 0, with first at most last."
    for key, pin in (("model.sha256", arm.model.sha256), ("training.source_sha256", training.source_sha256)):
        if pin is not None and not _SHA256.fullmatch(pin):
            yield key, "must be a SHA-256: 64 hexadecimal digits."
    for key, name in (("model.name", arm.model.name), ("model.revision", arm.model.revision), ("packet", arm.packet)):
        if not name.strip():
            yield key, "is empty. Give a name, or leave the key out."
    if any(token == "" or (isinstance(token, int) and token < 0) for token in arm.sampling.stop_tokens):
        yield "sampling.stop_tokens", "must list tokens as text, or as ids from 0."
    if objective.importance_low > objective.importance_high:
        yield "objective.importance_low", f"must be at most importance_high = {objective.importance_high}."
    if arm.workers.address is not None and not _ADDRESS.fullmatch(arm.workers.address):
        yield "workers.address", "must be `auto`, or the HOST:PORT of a Ray head node, such as head:6379."
    for key, gates in (("require", arm.require), ("allow_unmeasured", arm.allow_unmeasured), ("accept", arm.accept)):
        for name in gates:
            if name not in GATE_NAMES:
                hint = suggest(name, GATE_NAMES) or f" The gates are: {', '.join(GATE_NAMES)}."
                yield key, f"names `{name}`, which is no gate.{hint}"
    for name, reason in arm.accept.items():
        if not reason.strip():
            yield "accept", f"needs a reason for `{name}`, which the receipt carries."
    if objective.score_centering is not None:
        yield from _centering_problems(arm)


def _centering_problems(arm: Arm) -> Iterator[Problem]:
    sampling, objective = arm.sampling, arm.objective
    if not 0 < objective.mis_bounds[0] <= objective.mis_bounds[1]:
        yield "objective.mis_bounds", "must be [low, high] with 0 < low <= high. [bad_weight_bounds]"
    if sampling.top_p < 1 or sampling.top_k > 0:
        if not 0 < sampling.top_k <= sampling.candidates:
            yield (
                "sampling.top_k",
                f"must be from 1 to sampling.candidates = {sampling.candidates} under score centering with a filter, "
                "so that every token that could be drawn is recorded. [support_not_bounded]",
            )
        if objective.kl_beta > 0:
            yield (
                "objective.kl_beta",
                f"must be 0 under score centering with top_p or top_k, not {objective.kl_beta}: "
                "the policy is renormalised over the sampler's support and the reference is not.",
            )
    if objective.name == "rltt":
        yield "objective.score_centering", "cannot be combined with `rltt`. Set it to null, or use `grpo`."
    if objective.importance != "none":
        yield "objective.importance", "must be `none` under score centering, which has a weight of its own."
