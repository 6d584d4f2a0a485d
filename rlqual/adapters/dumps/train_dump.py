"""The train dump: one file a rank in version 1, and one for all in version 2."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from rlqual.adapters.dumps import archive
from rlqual.adapters.dumps.archive import Unreadable
from rlqual.adapters.dumps.rollout_dump import split_tokens
from rlqual.gates.phrases import some

PER_TOKEN = ("advantages", "log_probs", "rollout_log_probs", "ref_log_probs")
_PER_SAMPLE = (*PER_TOKEN, "tokens", "response_lengths", "loss_masks", "rewards", "truncated", "rollout_ids", "values")
_RENAMED = {"sample_indices": "sample_index", "partition": "rollout_position", "rollout_positions": "rollout_position"}

Context = tuple[int, int] | None  # the context-parallel rank and size, where they are saved
Slice = tuple[Context, list[float]]  # what such a rank holds of a response's per-token values


@dataclass
class TrainRecord:
    """One sample as the file has it. Its per-token lists may be one rank's slices, or of the wrong length."""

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
    version: int
    rank: int
    samples: list[TrainRecord]
    raw_rewards: list[float | None] | None  # of the whole batch, in rollout order
    critic: bool
    several_steps: bool
    context: Context


@dataclass
class TrainedRollout:
    samples: list[TrainRecord]
    raw_rewards: list[float | None] | None
    repeats: int = 0  # copies on other ranks
    unjoined: set[str] = field(default_factory=set)  # fields whose slices could not be put together


def read_version_1(document: dict[str, Any]) -> TrainFile:
    data = document["rollout_data"]
    if not isinstance(data, dict) or data.get("tokens") is None:
        raise Unreadable("it is empty: `rollout_data` holds no tokens. Check that the rollout produced any")
    count = len(archive.items(data["tokens"], "tokens"))
    keys = [key for key in (*_PER_SAMPLE, *_RENAMED, "local_raw_reward", "max_seq_lens") if data.get(key) is not None]
    columns = {_RENAMED.get(key, key): archive.items(data[key], key) for key in keys}
    if uneven := [key for key, column in columns.items() if len(column) != count]:
        raise Unreadable(f"`{uneven[0]}` has {len(columns[uneven[0]])} items for {count} samples. Check what wrote it")
    records = archive.records([{key: column[at] for key, column in columns.items()} for at in range(count)], "tokens")
    rank, size = archive.label(document.get("cp_rank")), archive.label(document.get("cp_size"))
    context = None if rank is None or size is None else (rank, size)
    samples = list(map(_sample, records))
    return TrainFile(1, _rank(document), samples, _raw_rewards(data), "values" in columns, False, context)


def read_version_2(document: dict[str, Any]) -> TrainFile:
    if (version := archive.label(document["format_version"])) != 2:
        raise Unreadable(f"its format_version is {version}, and only 2 is known. Upgrade rlqual")
    records = archive.records(document.get("samples"), "samples")
    shards = document.get("dp_shards")
    steps = [s.get("num_microbatches") for s in shards if isinstance(s, dict)] if isinstance(shards, list) else []
    several = any(isinstance(counts, list | tuple) and len(counts) > 1 for counts in steps)
    critic = records[0].get("values") is not None
    samples = list(map(_sample, records))
    return TrainFile(2, _rank(document), samples, _raw_rewards(document), critic, several, (0, 1))


def _rank(document: dict[str, Any]) -> int:
    return archive.label(document.get("rank")) or 0


def _raw_rewards(document: dict[str, Any]) -> list[float | None] | None:
    values = document.get("raw_reward")
    return None if values is None else list(map(_maybe_number, archive.items(values, "raw_reward")))


def _maybe_number(value: Any) -> float | None:
    return archive.number(value, "a reward") if archive.is_number(value) else None


def _sample(record: dict[str, Any]) -> TrainRecord:
    prompt, response = split_tokens(record.get("tokens"), record.get("response_lengths"))
    return TrainRecord(
        index=archive.label(record.get("sample_index", record.get("sample_indices"))),
        position=archive.label(record.get("rollout_position")),
        episode=archive.label(record.get("rollout_ids")),
        prompt=prompt,
        response=response,
        mask=[kept != 0 for kept in archive.numbers(record.get("loss_masks"), "loss_masks")],
        truncated=bool(_maybe_number(record.get("truncated"))),
        normalised=_maybe_number(record.get("rewards")),
        raw_reward=_maybe_number(record.get("local_raw_reward")),
        padded_length=archive.label(record.get("max_seq_lens")),
        per_token={key: archive.numbers(record[key], key) for key in PER_TOKEN if record.get(key) is not None},
    )


def merge_ranks(files: list[TrainFile], drawn: int | None) -> TrainedRollout:
    """Tensor-, pipeline- and context-parallel ranks hold the same samples; each counts once."""
    copies: dict[tuple[object, ...], list[tuple[TrainFile, TrainRecord]]] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.rank):
        seen: Counter[tuple[object, ...]] = Counter()
        for sample in file.samples:
            key = (sample.index, sample.position, *sample.prompt, *sample.response)
            seen[key] += 1
            if seen[key] > 1 and key[:2] != (None, None):
                raise Unreadable(
                    f"sample {_name(sample)} is repeated in one batch. Check how it is divided among ranks"
                )
            copies[(seen[key], *key)].append((file, sample))
    merged = TrainedRollout([], next((file.raw_rewards for file in files if file.raw_rewards is not None), None))
    for own in copies.values():
        merged.samples.append(_merge(own, merged.unjoined))
        merged.repeats += len(own) - 1
    if merged.raw_rewards is not None:
        _require_count(merged, len(merged.raw_rewards), files)
    if drawn is not None:
        _require_count(merged, drawn, files)
    return merged


def _require_count(merged: TrainedRollout, expected: int, files: list[TrainFile]) -> None:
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


def _merge(copies: list[tuple[TrainFile, TrainRecord]], unjoined: set[str]) -> TrainRecord:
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
        slices = [(file.context, copy.per_token[key]) for file, copy in last_stage if key in copy.per_token]
        if all(context and context[1] == 1 for context, _ in slices):
            continue
        if (values := _reassemble(slices, total, length, sample.padded_length)) is not None:
            sample.per_token[key] = values
        elif key == "advantages" and len(distinct := {value for _, part in slices for value in part}) == 1:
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


def _name(sample: TrainRecord) -> int | None:
    return sample.position if sample.index is None else sample.index


def _reassemble(slices: list[Slice], total: int, response: int, padded: int | None) -> list[float] | None:
    """`slices` come in the order of their global ranks, where tensor-parallel copies are neighbours."""
    for _, values in slices:
        if len(values) == response:
            return values
    if declared := dict(sorted((context, values) for context, values in slices if context)):
        layouts = [list(declared.values())] if all(size == len(declared) for _, size in declared) else []
    else:
        strides = (stride for stride in range(1, len(slices)) if len(slices) % stride == 0)
        layouts = [[values for _, values in slices[::stride]] for stride in strides]
    for layout in layouts:
        for length in filter(None, (padded, total)):
            if (whole := _unzigzag(layout, total, response, length)) is not None:
                return whole
    return None


def _unzigzag(slices: list[list[float]], total: int, response: int, length: int) -> list[float] | None:
    """Of 2n equal chunks of the sequence, rank r holds the r-th from each end; a logit scores the next token."""
    chunks = 2 * len(slices)
    size = -(-length // chunks)
    owners = [min(chunk, chunks - 1 - chunk) for chunk in (at // size for at in range(total - response - 1, total - 1))]
    if [owners.count(rank) for rank in range(len(slices))] != list(map(len, slices)) or min(owners, default=0) < 0:
        return None
    streams = list(map(iter, slices))
    return [next(streams[owner]) for owner in owners]
