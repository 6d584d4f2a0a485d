"""The continuous phase beside the run that was stopped and resumed, update by update."""

from dataclasses import dataclass

from rlqual.evidence.views import ArmEvidence, PhaseEvidence, Step, Timeline

_MOST_ROWS = 12


@dataclass(frozen=True)
class Pair:
    """One update on both ways. Each comparison is None where a side did not record it."""

    update: int
    phase: str
    gradient_norms: tuple[float | None, float | None]
    samples: bool | None
    weights: bool | None
    optimizer: bool | None
    other_state: bool | None

    @property
    def comparisons(self) -> list[bool | None]:
        return [self.samples, self.weights, self.optimizer, self.other_state]


def pairs(arm: ArmEvidence) -> list[Pair]:
    """Of a long run, the updates at its ends, around the restart and around the first difference."""
    continuous, restarted = arm.timelines
    straight = {step.index: step for step in continuous.steps}
    found = [_pair(continuous, straight[s.index], restarted, s) for s in restarted.steps if s.index in straight]
    if len(found) <= _MOST_ROWS:
        return found
    restart = next((index for index, pair in enumerate(found) if pair.phase == "resume"), 0)
    parting = next((index for index, pair in enumerate(found) if False in pair.comparisons), 0)
    centres = (0, restart, parting, len(found) - 1)
    return [pair for index, pair in enumerate(found) if any(abs(index - centre) <= 1 for centre in centres)]


def heldout_agreement(arm: ArmEvidence) -> tuple[int, int] | None:
    """How many held-out prompts decode to the same tokens, and of how many."""
    continuous, resumed = _decodes(arm.continuous), _decodes(arm.resume)
    if not continuous or not resumed:
        return None
    return sum(resumed.get(prompt) == tokens for prompt, tokens in continuous.items()), len(continuous)


def _pair(first_way: Timeline, first: Step, second_way: Timeline, second: Step) -> Pair:
    def same_state(part: str) -> bool | None:
        sides = ([getattr(share.state, part, None) for share in step.shares] for step in (first, second))
        return _same(*([state for state in side if state] for side in sides))

    return Pair(
        second.index,
        second.phase,
        (first.gradient_norm, second.gradient_norm),
        _same(_trained_on(first_way, first), _trained_on(second_way, second)),
        same_state("weights"),
        same_state("optimizer"),
        same_state("parts"),
    )


def _same(first: object, second: object) -> bool | None:
    return first == second if first and second else None


def _trained_on(timeline: Timeline, step: Step) -> list[tuple[list[int], list[int], str]]:
    samples = filter(None, map(timeline.sample_of, step.rows))
    return sorted((sample.prompt_tokens, sample.tokens, repr(sample.reward)) for sample in samples)


def _decodes(phase: PhaseEvidence) -> dict[str, list[int]]:
    heldouts = (worker.heldout for worker in phase.workers if worker.heldout)
    return {decode.prompt_id: decode.tokens for heldout in heldouts for decode in heldout.decodes}
