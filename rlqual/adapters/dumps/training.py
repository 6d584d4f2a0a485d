"""The train dump: one file a rank in version 1, and one for all in version 2."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from rlqual.adapters.dumps import loading
from rlqual.adapters.dumps.context_parallel import Slice, reassemble
from rlqual.adapters.dumps.loading import Unreadable
from rlqual.adapters.dumps.rollouts import split_tokens
from rlqual.gates.phrases import some

PER_TOKEN = ("advantages", "log_probs", "rollout_log_probs", "ref_log_probs")
_PER_SAMPLE = (*PER_TOKEN, "tokens", "response_lengths", "loss_masks", "rewards", "truncated", "rollout_ids", "values")
_RENAMED = {"sample_indices": "sample_index", "partition": "rollout_position", "rollout_positions": "rollout_position"}


@dataclass
class TrainedSample:
    index: int | None
    position: int | None  # in the rollout dump
    episode: int | None
    prompt: list[int]
    response: list[int]
    mask: list[bool]
    truncated: bool
    normalised: float | None
    raw_reward: float | None
    padded_length: int | None
    per_token: dict[str, list[float]]


@dataclass(frozen=True)
class TrainFile:
    rollout: int
    version: int
    rank: int
    samples: list[TrainedSample]
    raw_rewards: list[float | None] | None  # of the whole batch, in rollout order
    critic: bool
    several_steps: bool
    context: tuple[int, int] | None = None  # the context-parallel rank and size, where they are saved


@dataclass
class TrainedRollout:
    samples: list[TrainedSample]
    raw_rewards: list[float | None] | None
    repeats: int = 0  # copies on other ranks
    unjoined: set[str] = field(default_factory=set)  # fields whose slices could not be put together


def read_version_1(rollout: int, document: dict[str, Any]) -> TrainFile:
    data = document["rollout_data"]
    if not isinstance(data, dict) or data.get("tokens") is None:
        raise Unreadable("it is empty: `rollout_data` holds no tokens. Check that the rollout produced any")
    count = len(loading.items(data["tokens"], "tokens"))
    keys = [key for key in (*_PER_SAMPLE, *_RENAMED, "local_raw_reward", "max_seq_lens") if data.get(key) is not None]
    columns = {_RENAMED.get(key, key): loading.items(data[key], key) for key in keys}
    if uneven := [key for key, column in columns.items() if len(column) != count]:
        raise Unreadable(f"`{uneven[0]}` has {len(columns[uneven[0]])} items for {count} samples. Check what wrote it")
    records = loading.records([{key: column[at] for key, column in columns.items()} for at in range(count)], "tokens")
    rank, size = loading.label(document.get("cp_rank")), loading.label(document.get("cp_size"))
    context = None if rank is None or size is None else (rank, size)
    samples = list(map(_sample, records))
    return TrainFile(rollout, 1, _rank(document), samples, _raw_rewards(data), "values" in columns, False, context)


def read_version_2(rollout: int, document: dict[str, Any]) -> TrainFile:
    if (version := loading.label(document["format_version"])) != 2:
        raise Unreadable(f"its format_version is {version}, and only 2 is known. Upgrade rlqual")
    records = loading.records(document.get("samples"), "samples")
    shards = document.get("dp_shards")
    steps = [s.get("num_microbatches") for s in shards if isinstance(s, dict)] if isinstance(shards, list) else []
    several = any(isinstance(counts, list | tuple) and len(counts) > 1 for counts in steps)
    critic = records[0].get("values") is not None
    samples = list(map(_sample, records))
    return TrainFile(rollout, 2, _rank(document), samples, _raw_rewards(document), critic, several, (0, 1))


def _rank(document: dict[str, Any]) -> int:
    return loading.label(document.get("rank")) or 0


def _raw_rewards(document: dict[str, Any]) -> list[float | None] | None:
    values = document.get("raw_reward")
    return None if values is None else list(map(_maybe_number, loading.items(values, "raw_reward")))


def _maybe_number(value: Any) -> float | None:
    return loading.number(value, "a reward") if loading.is_number(value) else None


def _sample(record: dict[str, Any]) -> TrainedSample:
    prompt, response = split_tokens(record.get("tokens"), record.get("response_lengths"))
    return TrainedSample(
        index=loading.label(record.get("sample_index", record.get("sample_indices"))),
        position=loading.label(record.get("rollout_position")),
        episode=loading.label(record.get("rollout_ids")),
        prompt=prompt,
        response=response,
        mask=[kept != 0 for kept in loading.numbers(record.get("loss_masks"), "loss_masks")],
        truncated=bool(_maybe_number(record.get("truncated"))),
        normalised=_maybe_number(record.get("rewards")),
        raw_reward=_maybe_number(record.get("local_raw_reward")),
        padded_length=loading.label(record.get("max_seq_lens")),
        per_token={key: loading.numbers(record[key], key) for key in PER_TOKEN if record.get(key) is not None},
    )


def merge_ranks(files: list[TrainFile]) -> TrainedRollout:
    """Tensor-, pipeline- and context-parallel ranks hold the same samples; each counts once."""
    copies: dict[tuple[object, ...], list[tuple[TrainFile, TrainedSample]]] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.rank):
        seen: Counter[tuple[object, ...]] = Counter()
        for sample in file.samples:
            key = (sample.index, sample.position, *sample.prompt, *sample.response)
            seen[key] += 1
            if seen[key] > 1 and key[:2] != (None, None):
                raise Unreadable(
                    f"sample {_name(sample)} is repeated in one batch. Check how it is divided among ranks"
                )
            copies[seen[key], *key].append((file, sample))
    merged = TrainedRollout([], next((file.raw_rewards for file in files if file.raw_rewards is not None), None))
    for own in copies.values():
        merged.samples.append(_merge(own, merged.unjoined))
        merged.repeats += len(own) - 1
    if merged.raw_rewards is not None:
        require_count(merged, len(merged.raw_rewards), files)
    return merged


def require_count(merged: TrainedRollout, expected: int, files: list[TrainFile]) -> None:
    found, ranks = len(merged.samples), some(sorted(file.rank for file in files), 8)
    if found < expected:
        repeats = f", and repeat {merged.repeats} across ranks" if merged.repeats else ""
        raise Unreadable(
            f"the files (rank {ranks}) hold {found} of the batch's {expected} samples{repeats}. Add the missing "
            "ranks' files; if there are none, check that data-parallel ranks get different samples"
        )
    if found > expected:
        raise Unreadable(
            f"the files (rank {ranks}) hold {found} different samples for a batch of {expected}, so ranks that repeat "
            "a sample disagree on it. Check that all files are of one run"
        )


def _merge(copies: list[tuple[TrainFile, TrainedSample]], unjoined: set[str]) -> TrainedSample:
    last_stage = [copy for copy in copies if copy[1].per_token.keys() & {"advantages", "log_probs"}] or copies
    sample = last_stage[0][1]
    length, total = len(sample.response), len(sample.prompt) + len(sample.response)
    for file, other in copies:
        advantages = [copy.per_token.get("advantages", []) for copy in (sample, other)]
        whole = len(advantages[0]) == len(advantages[1]) == length
        same = _alike([sample.normalised or 0.0], [other.normalised or 0.0]) and (not whole or _alike(*advantages))
        if other.mask != sample.mask or not same:
            raise Unreadable(
                f"ranks {last_stage[0][0].rank} and {file.rank} repeat sample {_name(sample)} with different masks or "
                "advantages. Check that all files are of one run"
            )
    for key in list(sample.per_token):
        slices = [Slice(copy.per_token[key], file.context) for file, copy in last_stage if key in copy.per_token]
        if all(part.context and part.context[1] == 1 for part in slices):
            continue
        if (values := reassemble(slices, total, length, sample.padded_length)) is not None:
            sample.per_token[key] = values
        elif key == "advantages" and len(distinct := {value for part in slices for value in part.values}) == 1:
            sample.per_token[key] = [distinct.pop()] * length
        else:
            del sample.per_token[key]
            unjoined.add(key)
    return sample


def _alike(one: list[float], other: list[float]) -> bool:
    return one == other or all(
        math.isclose(a, b, rel_tol=1e-2, abs_tol=1e-4) or not math.isfinite(a - b)
        for a, b in zip(one, other, strict=True)
    )


def _name(sample: TrainedSample) -> int | None:
    return sample.position if sample.index is None else sample.index
