"""Whether a stack repeats itself bit for bit. That is measured, and decides how strictly its resume is judged."""

from dataclasses import replace
from itertools import takewhile

import numpy as np

from rlqual.evidence import PhaseEvidence, Timeline
from rlqual.evidence.records import Decode
from rlqual.gates.case import Case
from rlqual.gates.divergence.difference import Difference, Excuse
from rlqual.gates.divergence.walk import Walk

_ORDER, _SCHEDULE = ("prompts", "resampling", "cursor"), ("schedule", "scheduler")
ORDER_AND_SCHEDULE = (*_ORDER, *_SCHEDULE)
_GLOBAL_GENERATORS = ("rng.torch", "rng.cuda", "rng.python", "rng.numpy")
_FEWEST_SAMPLES = 16


class Launches:
    """The continuous run beside the restarted one."""

    def __init__(self, case: Case) -> None:
        declared, walk = case.declared, Walk(case.continuous, case.restarted)
        self.partial, self.compared = walk.partial, list(walk)
        self.restart: int | None = declared.split_after + 1  # the first update after it
        ours, theirs = ([b.index for b in way.batches] + [s.index for s in way.steps] for way in case.arm.timelines)
        self._start = min(theirs, default=None)
        if self.partial:
            self.restart = declared.resumed_at
            if self.restart is None and ours and theirs and min(theirs) > min(ours):
                self.restart = min(theirs)
            differing = (item.differences for item in self.compared if item.differences)
            self.differences = [min(found, key=lambda own: own.excuse is not Excuse.NONE) for found in differing]
        else:
            done = {item.update for item in self.compared if item.is_step and item.update <= declared.updates}
            found = (own for item in self.compared if item.update in done for own in item.differences)
            self.differences = [own for own in found if own.topic != "sampler"]  # logprob-agreement judges those
        self.after = [item for item in self.compared if item.update >= (self.restart or 0)]
        self.unlike = {own.topic for own in self.differences if self.precedes(own.update)}
        self._between_resumes = [] if self.partial else _between_resumes(case)
        self.unlike |= {own.topic for own in self._between_resumes if _is_bookkeeping(own)}
        self.first = next((own for own in self.differences if not self.is_idle(own)), None)
        self.proof = None if self.partial else self._proof(case)  # that two launches of one phase differ
        self.exact = not self.proof and (self.first is None or self._is_held_to_repeat(case, self.first))
        # What any stack must keep. Under dynamic sampling, luck decides how many prompts a rollout takes.
        self.kept = _SCHEDULE if self.proof and declared.data.drops_flat_groups else ORDER_AND_SCHEDULE

    def is_idle(self, found: Difference) -> bool:
        """A run's id or its clock differs between any two launches. If such a part matters, more than it differs."""
        is_its_launchs = not self.partial and _is_bookkeeping(found) and found.topic in self.unlike
        return is_its_launchs or may_be_idle(found.topic)

    def precedes(self, update: int) -> bool:
        """A run's very first update lies before its restart, wherever that is."""
        if self.restart is not None:
            return update < self.restart
        return update == self._start and update <= 1 and self.compared[0].update < self.compared[-1].update

    def label(self, difference: Difference) -> str:
        labels = (item.label for item in self.compared if self.partial and difference in item.differences)
        return next(labels, f"update {difference.update}")

    def _proof(self, case: Case) -> Difference | None:
        first, arm = self.first, case.arm
        if first and self.precedes(first.update):
            return replace(first, detail=f"in update {first.update} of the second launch, {first.detail}")
        if first and first.topic == "rewards" and case.declared.reward.random:
            return replace(first, detail=f"the reward is declared random, and in update {first.update} {first.detail}")
        if first and case.declared.data.rows_in_any_order and self._is_by_order(case, first):
            return replace(first, detail=f"rows come as they finish, and in update {first.update} {first.detail}")
        if arm.first_resume is None or not (arm.first_resume.finished and arm.resume.finished) or _lost_its_seed(case):
            return None
        if other := next((own for own in self._between_resumes if not self.is_idle(own)), None):
            return replace(other, detail=f"two resumes of one checkpoint part in update {other.update}: {other.detail}")
        if decodes_of(arm.first_resume) != decodes_of(arm.resume):
            return Difference("state", "decodes", "two resumes of one checkpoint decode the held-out prompts otherwise")
        return None

    def _is_by_order(self, case: Case, first: Difference) -> bool:
        """Under dynamic sampling the order also decides which groups are kept."""
        reordered = any(own.topic == "rows" and own.update <= first.update for own in self.differences)
        is_its_effect = first.topic == "rows" or (first.stage == "advantages" and first.excuse is Excuse.ROUNDING)
        return (reordered and is_its_effect) or (case.declared.data.drops_flat_groups and first.topic not in _SCHEDULE)

    def _is_held_to_repeat(self, case: Case, first: Difference) -> bool:
        if first.update < (self.restart or 0):
            return False
        if not self.partial or "deterministic" not in case.declared.assumed:
            return case.declared.deterministic
        # Two equal updates show that the stack repeats itself, its training included.
        alike = list(takewhile(lambda item: not item.differences, self.compared))
        updates = {item.update for item in alike if item.update < first.update}
        return len(updates) > 1 or any(item.what == "checkpoints" for item in alike)


def _between_resumes(case: Case) -> list[Difference]:
    if case.arm.first_resume is None:
        return []
    walk = Walk(Timeline([case.arm.split, case.arm.first_resume]), case.restarted)
    return [own for item in walk for own in item.differences if own.topic != "sampler"]


def _is_bookkeeping(found: Difference) -> bool:
    return found.stage == "state" and found.topic not in ("weights", "optimizer", "reference", *ORDER_AND_SCHEDULE)


def _lost_its_seed(case: Case) -> bool:
    """Rounding does not let two launches draw all samples alike, and then most otherwise from the same weights."""
    before = sum(len(batch.samples) for batch in case.arm.split.batches)
    for batch in case.arm.resume.batches[:1]:
        twin = case.continuous.batch(batch.index)
        if twin and batch.after_update == twin.after_update == case.declared.split_after:
            pairs = zip(batch.samples, twin.samples, strict=False)
            differing = [not np.array_equal(one.tokens, other.tokens) for one, other in pairs]
            return before >= _FEWEST_SAMPLES and 2 * sum(differing) > len(differing)
    return False


def decodes_of(phase: PhaseEvidence) -> dict[str, Decode]:
    return {decode.prompt_id: decode for worker in phase.workers if worker.heldout for decode in worker.heldout.decodes}


def may_be_idle(part: str) -> bool:
    """A global generator may serve only a logger, and a buffer outside the state dict may be a cache."""
    return part in _GLOBAL_GENERATORS or part.startswith("unsaved buffer ")


def must_repeat(case: Case) -> bool:
    """By the user's word: `--deterministic`, or a recipe's `training.deterministic`."""
    declared = case.declared
    return declared.deterministic and "deterministic" not in declared.assumed and not declared.reward.random
