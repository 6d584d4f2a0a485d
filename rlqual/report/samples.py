"""Groups of samples to show, with the loss mask laid over their tokens."""

from collections import Counter
from dataclasses import dataclass

from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import ArmEvidence, Batch, Timeline
from rlqual.gates.result import GateResult
from rlqual.report.phrases import counted

_GROUPS, _SAMPLES = 4, 8
_HEAD, _TAIL = 96, 48  # tokens kept of a long completion; its end holds the answer and the end token
_LONGEST_PIECE, _LONGEST_TEXT = 32, 600


@dataclass(frozen=True)
class Token:
    text: str
    mask: str  # kept, masked, unknown or gap


@dataclass(frozen=True)
class Completion:
    sample: Sample
    tokens: list[Token]
    text: str  # where the tokens were recorded as ids only
    remarks: list[str]

    @property
    def direction(self) -> str:
        advantage = self.sample.advantage or 0.0
        return "up" if advantage > 0 else "down" if advantage < 0 else "flat"


@dataclass(frozen=True)
class Group:
    number: int
    prompt: str
    size: int
    mixed: bool
    completions: list[Completion]


@dataclass(frozen=True)
class Shown:
    phase: str
    rollout: int
    group_count: int
    groups: list[Group]


def shown_rollouts(arm: ArmEvidence, failure: GateResult | None) -> list[Shown]:
    """The rollout of the arm's first failure, or else its first; and the last of the continuous phase."""
    batches = [(timeline, batch) for timeline in arm.timelines for batch in timeline.batches]
    at_fault = [
        (timeline, batch)
        for timeline, batch in batches
        if failure and batch.after_update < (failure.update or 0)
        if any(phase.name == failure.phase for phase in timeline.phases)
    ]
    continuous = [pair for pair in batches if pair[1].phase == arm.continuous.name]
    chosen = {(pair[1].phase, pair[1].index): pair for pair in (at_fault[-1:] or batches[:1]) + continuous[-1:]}
    return [_shown(timeline, batch) for timeline, batch in chosen.values()]


def _shown(timeline: Timeline, batch: Batch) -> Shown:
    rows = {row.sample: row for step in reversed(timeline.steps) for row in step.rows if row.rollout == batch.index}
    mixed = [number for number, samples in batch.groups.items() if _mixed(samples)]
    flat = [number for number, samples in batch.groups.items() if not _mixed(samples)]
    numbers = list(dict.fromkeys([*mixed[:1], *flat[:1], *batch.groups]))[:_GROUPS]
    groups = [_group(number, batch.groups[number], rows) for number in numbers]
    return Shown(batch.phase, batch.index, len(batch.groups), groups)


def _mixed(samples: list[Sample]) -> bool:
    return len({str(sample.reward) for sample in samples if sample.reward is not None}) > 1


def _group(number: int, samples: list[Sample], rows: dict[int, TrainedRow]) -> Group:
    first = samples[0]
    prompt = _ends(first.prompt_text) if first.prompt_text else f"prompt {first.prompt_id[:80]}"
    one_per_reward = {str(sample.reward): sample.id for sample in reversed(samples)}.values()
    picked = sorted(samples, key=lambda sample: sample.id not in one_per_reward)[:_SAMPLES]
    picked.sort(key=lambda sample: sample.id)
    return Group(number, prompt, len(samples), _mixed(samples), [_completion(s, rows.get(s.id)) for s in picked])


def _completion(sample: Sample, row: TrainedRow | None) -> Completion:
    masks, remarks = _masks(sample, row)
    readable = sample.pieces is not None and len(sample.pieces) == len(sample.tokens)

    def token(at: int) -> Token:
        return Token(_piece(sample.pieces[at]) if sample.pieces and readable else f"{sample.tokens[at]} ", masks[at])

    places = range(len(masks))
    if len(places) > _HEAD + _TAIL + 1:
        hidden = ", ".join(counted(count, f"{mask} token") for mask, count in Counter(masks[_HEAD:-_TAIL]).items())
        tokens = [*map(token, places[:_HEAD]), Token(f" … {hidden} … ", "gap"), *map(token, places[-_TAIL:])]
    else:
        tokens = list(map(token, places))
    if sample.finish != "stop":
        remarks.append("truncated" if sample.finish == "length" else sample.finish[:_LONGEST_PIECE])
    return Completion(sample, tokens, "" if readable else _ends(sample.text or ""), remarks)


def _masks(sample: Sample, row: TrainedRow | None) -> tuple[list[str], list[str]]:
    """A mask is drawn only on tokens that the loss saw in the same place."""
    if row is None:
        return ["unknown"] * len(sample.tokens), ["no training recorded"]
    start, kept = len(sample.prompt_tokens), set(row.trained)
    end = start + len(sample.tokens)
    masks = [
        "unknown" if row.tokens[at : at + 1] != [token] else "kept" if at in kept else "masked"
        for at, token in enumerate(sample.tokens, start)
    ]
    remarks = ["trained on other tokens"] if row.tokens[start:end] != sample.tokens else []
    if outside := sum(not start <= at < end for at in kept):
        remarks.append(f"{counted(outside, 'prompt or padding token')} trained")
    return masks, remarks


def _piece(piece: str) -> str:
    return (piece if len(piece) <= _LONGEST_PIECE else piece[:_LONGEST_PIECE] + "…").replace("\n", "↵") or "∅"


def _ends(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"
