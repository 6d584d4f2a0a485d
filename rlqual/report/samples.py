"""Groups of samples to show, with the loss mask laid over their tokens."""

from collections import Counter
from typing import Any

from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.evidence.views import ArmEvidence, Batch, Timeline
from rlqual.gates.result import GateResult
from rlqual.report.phrases import counted

_GROUPS, _SAMPLES = 4, 8
_HEAD, _TAIL = 96, 48  # tokens kept of a long completion; its end holds the answer and the end token
_LONGEST_PIECE, _LONGEST_TEXT = 32, 600

Shown = dict[str, Any]  # for the template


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
    steps = (step for step in timeline.steps if step.index > batch.after_update)
    segments: dict[int, Segment] = {}
    for step in steps:
        segments = {one.sample: one for one in step.segments if one.rollout == batch.index} | segments
    pieces = {token: piece for worker in batch.workers for token, piece in worker.pieces.get(batch.index, {}).items()}
    mixed = [number for number, samples in batch.groups.items() if _mixed(samples)]
    flat = [number for number, samples in batch.groups.items() if not _mixed(samples)]
    numbers = list(dict.fromkeys([*mixed[:1], *flat[:1], *batch.groups]))[:_GROUPS]
    groups = [_group(number, batch.groups[number], segments, pieces) for number in numbers]
    return {"batch": batch, "groups": groups}


def _mixed(samples: list[Trajectory]) -> bool:
    return len({str(sample.reward) for sample in samples if sample.reward is not None}) > 1


def _group(number: int, samples: list[Trajectory], segments: dict[int, Segment], pieces: dict[str, str]) -> Shown:
    first = samples[0]
    prompt = _ends(first.prompt_text) if first.prompt_text else f"prompt {first.prompt_id[:80]}"
    one_per_reward = {str(sample.reward): sample.id for sample in reversed(samples)}.values()
    picked = sorted(samples, key=lambda sample: sample.id not in one_per_reward)[:_SAMPLES]
    picked.sort(key=lambda sample: sample.id)
    completions = [_completion(sample, segments.get(sample.id), pieces) for sample in picked]
    return {"number": number, "prompt": prompt, "size": len(samples), "mixed": _mixed(samples), "rows": completions}


def _completion(sample: Trajectory, segment: Segment | None, pieces: dict[str, str]) -> Shown:
    masks, remarks = _masks(sample, segment)
    ids = list(map(str, sample.completion.tolist()))
    readable = pieces.keys() >= set(ids)
    texts = [_piece(pieces[token]) if readable else f"{token} " for token in ids]
    tokens = list(zip(texts, masks, strict=False))
    if len(tokens) > _HEAD + _TAIL + 1:
        hidden = ", ".join(counted(count, f"{mask} token") for mask, count in Counter(masks[_HEAD:-_TAIL]).items())
        tokens[_HEAD:-_TAIL] = [(f" … {hidden} … ", "gap")]
    if sample.finish != "stop":
        remarks.append("truncated" if sample.finish == "length" else sample.finish[:_LONGEST_PIECE])
    text = "" if readable else _ends(sample.text or "")  # where the tokens were recorded as ids only
    return {"sample": sample, "tokens": tokens, "text": text, "remarks": remarks, "direction": _direction(sample)}


def _direction(sample: Trajectory) -> str:
    advantage = sample.advantage or 0.0
    return "up" if advantage > 0 else "down" if advantage < 0 else "flat"


def _masks(sample: Trajectory, segment: Segment | None) -> tuple[list[str], list[str]]:
    """A mask is drawn only on tokens that the loss saw in the same place."""
    completion = sample.completion.tolist()
    if segment is None:
        return ["unknown"] * len(completion), ["no training recorded"]
    start, end, kept, seen = sample.prompt_length, len(sample.tokens), set(segment.trained), segment.tokens.tolist()
    masks = ["kept" if at in kept else "masked" for at in range(start, end)]
    masks = [
        mask if seen[at : at + 1] == [completion[at - start]] else "unknown" for at, mask in enumerate(masks, start)
    ]
    remarks = ["trained on other tokens"] if seen[start:end] != completion else []
    if outside := sum(not start <= at < end for at in kept):
        remarks.append(f"{counted(outside, 'prompt or padding token')} trained")
    return masks, remarks


def _piece(piece: str) -> str:
    return (piece if len(piece) <= _LONGEST_PIECE else piece[:_LONGEST_PIECE] + "…").replace("\n", "↵") or "∅"


def _ends(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"
