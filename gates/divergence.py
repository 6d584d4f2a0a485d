"""The first stage at which two ways through the same updates part."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlqual.evidence.records import Sample, State
from rlqual.evidence.views import Batch, Step, Timeline
from rlqual.gates.phrases import short, some

_GLOBAL_GENERATORS = ("rng.torch", "rng.cuda", "rng.python", "rng.numpy")
_PARTS = {"cursor": "the data cursor", "pending": "the unfinished rollout batch"}
_DIGEST = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Difference:
    stage: str
    update: int
    detail: str


def may_be_idle(part: str) -> bool:
    """A global generator may serve only a logger, and a buffer outside the state dict may be a cache."""
    return part in _GLOBAL_GENERATORS or part.startswith("unsaved buffer ")


def differences(one: Timeline, other: Timeline, updates: range) -> Iterator[Difference]:
    """Bit for bit, earliest first, over those of `updates` that both completed. The details speak of `other`."""
    steps, other_steps = ({step.index: step for step in timeline.steps} for timeline in (one, other))
    for index in sorted(index for index in steps.keys() & other_steps.keys() if index in updates):
        batches, other_batches = ([b for b in t.batches if b.after_update == index - 1] for t in (one, other))
        found = [*_batch_differences(batches, other_batches, one), *_step_differences(steps[index], other_steps[index])]
        yield from (Difference(stage, index, detail) for stage, detail in found)


def state_differences(saved: State, held: State) -> Iterator[tuple[str, str]]:
    """Each as a topic and a clause about `held`."""
    if changed := _changed(saved.weights, held.weights):
        yield "weights", f"the weights differ in {len(changed)} of {len(saved.weights)} tensors ({some(changed, 1)})"
    if changed := _changed(saved.optimizer, held.optimizer):
        slots = {name.rpartition(":")[2] for name in changed}
        parts = ["moments"] * bool(slots - {"step", "master"}) + ["step count"] * ("step" in slots)
        what = " and ".join(parts + ["master weights"] * ("master" in slots))
        yield (
            "optimizer",
            f"Adam's state differs in its {what} ({some(changed, 1) if held.optimizer else 'it is empty'})",
        )
    if saved.reference != held.reference:
        yield "reference", "the KL reference model changed"
    for name in _changed(saved.parts, held.parts):
        what = f"the RNG state ({name})" if name.startswith("rng") else _PARTS.get(name, f"the {name}")
        values = f": {short(held.parts.get(name))} for {short(saved.parts.get(name))}"
        yield name, f"{what} differs{'' if 'buffer ' in name or _DIGEST.search(saved.parts.get(name, '')) else values}"


def prompts_of(batch: Batch) -> list[str]:
    return [group[0].prompt_id for group in batch.groups.values()]


def _batch_differences(batches: list[Batch], others: list[Batch], timeline: Timeline) -> Iterator[tuple[str, str]]:
    if len(others) != len(batches):
        again = "it samples again, where the other goes on with its stored rollout batch"
        yield "resampling", again if len(others) > len(batches) else "it draws no new rollout batch"
        return
    for batch, other in zip(batches, others, strict=True):
        if prompts_of(batch) != prompts_of(other):
            detail = f"it trains on the prompts {some(prompts_of(other))} in place of {some(prompts_of(batch))}"
            earlier = [
                b.index for b in timeline.batches if b.index < batch.index and prompts_of(b) == prompts_of(other)
            ]
            yield "prompts", detail + (f", which replays the data order of rollout {earlier[0]}" if earlier else "")
            continue
        views: list[tuple[str, Callable[[Sample], Any]]] = [
            ("rollouts", lambda sample: (sample.prompt_tokens, sample.tokens, sample.text)),
            ("rewards", lambda sample: sample.reward),
            ("advantages", lambda sample: sample.advantage),
        ]
        for stage, view in views:
            values, other_values = ([repr(view(sample)) for sample in b.samples] for b in (batch, other))
            if values != other_values:
                unequal = sum(a != b for a, b in zip(values, other_values, strict=False)) + abs(
                    len(values) - len(other_values)
                )
                yield stage, f"the {stage} differ in {unequal} of {len(values)} samples"


def _step_differences(step: Step, other: Step) -> Iterator[tuple[str, str]]:
    if [(row.tokens, row.trained) for row in step.rows] != [(row.tokens, row.trained) for row in other.rows]:
        yield "rollouts", "other rows reach the loss, or in another order"
    for name, whose in (("logprobs", "trainer's"), ("old_logprobs", "old"), ("ref_logprobs", "KL reference model's")):
        if repr([getattr(row, name) for row in step.rows]) != repr([getattr(row, name) for row in other.rows]):
            yield "reference" if name == "ref_logprobs" else "logprobs", f"the {whose} log-probabilities differ"
    for worker, twin in zip(step.workers, other.workers, strict=False):
        update, again = worker.updates[step.index], twin.updates[step.index]
        norms, other_norms = ({t.name: repr(t.gradient_norm) for t in u.tensors} for u in (update, again))
        probes, other_probes = worker.probes.get(step.index), twin.probes.get(step.index)
        same_probes = not (probes and other_probes) or np.array_equal(
            probes.gradient, other_probes.gradient, equal_nan=True
        )
        if norms != other_norms or not same_probes:
            yield "gradient", f"the gradient differs ({some(_changed(norms, other_norms), 1) or 'at its probes'})"
        for tensor, other_tensor in zip(update.tensors, again.tensors, strict=False):
            if tensor.lr != other_tensor.lr and None not in (tensor.lr, other_tensor.lr):
                yield "schedule", f"the learning rate is {other_tensor.lr:g} in place of {tensor.lr:g}"
                break
        if update.state and again.state:
            yield from state_differences(update.state, again.state)


def _changed(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]
