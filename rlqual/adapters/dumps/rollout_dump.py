"""The rollout dump of slime, Miles and vime: the samples, before they are converted for training."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from rlqual.adapters.dumps import archive
from rlqual.adapters.dumps.archive import Unreadable
from rlqual.adapters.dumps.options import DumpOptions
from rlqual.errors import InputError
from rlqual.evidence.trajectories import Trajectory
from rlqual.gates.phrases import some

_FINISH = {"truncated": "length", "aborted": "abort", "failed": "abort", "pending": "abort"}


@dataclass(frozen=True)
class RolloutDump:
    rollout: int
    samples: list[Trajectory]  # each numbered by its place in the file
    indices: list[int | None]  # the trainer's own numbers for them
    groups_known: bool = True
    misaligned: str = ""  # a per-token list of the wrong length is the trainer's fault, for a gate to name


def read_rollout(rollout: int, document: dict[str, Any], options: DumpOptions) -> RolloutDump:
    records = archive.records(document["samples"], "samples")
    indices = [archive.label(record.get("index")) for record in records]
    sequences = [split_tokens(record.get("tokens"), record.get("response_length")) for record in records]
    prompts = [prompt_id(r.get("prompt") or prompt) for r, (prompt, _) in zip(records, sequences, strict=True)]
    groups = _groups(records, prompts, options.samples_per_prompt)
    copies = Counter(
        (i, g, *p, -1, *t) for i, g, (p, t) in zip(indices, groups, sequences, strict=True) if i is not None
    )
    if repeated := [key[0] for key, count in copies.items() if count > 1]:
        raise Unreadable(f"it repeats samples (index {some(repeated)}). Check how the rollout's parts were gathered")

    samples, prompt_of_group, misaligned = [], dict[int, str](), ""
    for at, (record, (prompt, response)) in enumerate(zip(records, sequences, strict=True)):
        episode, text = archive.label(record.get("rollout_id")), record.get("response")
        per_token: dict[str, list[float] | None] = {}
        for key, what in (("loss_mask", "mask entries"), ("rollout_log_probs", "log-probabilities")):
            values = None if record.get(key) is None else archive.numbers(record[key], key)
            if values is not None and len(values) != len(response) and (values or key == "loss_mask"):
                misaligned = misaligned or f"sample {at} has {len(values)} {what} for {len(response)} response tokens"
            per_token[key] = values if values and len(values) == len(response) else None
        samples.append(
            Trajectory.of(
                prompt,
                response,
                [] if record.get("remove_sample") is True else per_token["loss_mask"],
                per_token["rollout_log_probs"],
                id=at,
                group=groups[at],
                prompt_id=prompt_of_group.setdefault(groups[at], prompts[at]),  # later turns have longer prompts
                finish=_FINISH.get(str(record.get("status")), "stop"),
                reward=_reward(record.get("reward"), options.reward_key),
                text=text if isinstance(text, str) else None,
                episode=indices[at] if episode is None else episode,
            )
        )
    return RolloutDump(rollout, samples, indices, misaligned=misaligned)


def split_tokens(tokens: Any, response_length: Any) -> tuple[list[int], list[int]]:
    ids, length = archive.integers(tokens, "tokens"), archive.integer(response_length, "response_length")
    if max(map(abs, ids), default=0) >= 2**31:
        raise Unreadable("`tokens` holds a number too large for a token id. Check what wrote the file")
    if not 0 <= length <= len(ids):
        raise Unreadable(f"a response of {length} tokens lies in a sequence of {len(ids)}. Check what wrote the file")
    return ids[: len(ids) - length], ids[len(ids) - length :]


def prompt_id(prompt: object) -> str:
    return hashlib.sha256(ascii(prompt).encode()).hexdigest()[:12]


def _groups(records: list[dict[str, Any]], prompts: list[str], size: int | None) -> list[int]:
    numbers = [number for record in records if (number := archive.label(record.get("group_index"))) is not None]
    if len(numbers) == len(records):
        return numbers
    if size:
        return [at // size for at in range(len(records))]
    places = {prompt: at for at, prompt in enumerate(dict.fromkeys(prompts))}
    return [places[prompt] for prompt in prompts]


def _reward(value: Any, key: str | None) -> float | None:
    if isinstance(value, dict):
        key = next(iter(value)) if key is None and len(value) == 1 else key
        if key not in value:
            found = f"has no key `{key}`" if key else "is a dict"
            raise InputError(f"the reward {found}. Pass --reward-key with the one trained on: {some(value, 12)}.")
        value = value[key]
    return None if value is None else archive.number(value, "reward")
