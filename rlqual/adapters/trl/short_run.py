"""The script's rows, and the short run that stands for the real job: its length, its split and the rows it keeps."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset

from rlqual.adapters.trl import events
from rlqual.adapters.trl.events import Events
from rlqual.adapters.trl.releases import release
from rlqual.capture import splits
from rlqual.capture.prompts import HELDOUT_PROMPTS, canonical, name_of, undisturbed_generators
from rlqual.capture.session import Options
from rlqual.errors import RecorderError
from rlqual.guard import tracer

STREAM_ROWS = 256  # of an iterable data set, only these first ones are read
_CUTS_TRIED = 4
_ROLLOUTS_COMPARED = 6
_SETTLING_UPDATES = 4  # before the restart, where the first may overflow while a loss scale comes down


@dataclass(frozen=True)
class Rows:
    sha256: str
    count: int | None  # None: a stream
    names: list[str] | None  # of every row's prompt, where the rows are fixed
    prompts: list[Any]  # of the first rows


def read_rows(dataset: Any) -> Rows:
    digest = hashlib.sha256()
    with undisturbed_generators():
        first = list(itertools.islice(dataset, STREAM_ROWS))
    prompts = [row.get("prompt") for row in first]
    if not isinstance(dataset, Dataset):
        if len(first) == STREAM_ROWS:
            tracer.note("unseen", f"the rows of a stream past the first {STREAM_ROWS}, unless pinned files hold them")
        digest.update(canonical(first))
        return Rows(digest.hexdigest(), None, None, prompts)
    for batch in dataset.with_format("arrow").iter(1024):
        digest.update(canonical(batch.to_pydict()))
    fixed = dataset.format["type"] is None and "prompt" in dataset.column_names
    names = None
    if fixed:
        names = [name_of(prompt) for batch in dataset.select_columns("prompt").iter(1024) for prompt in batch["prompt"]]
    return Rows(digest.hexdigest(), len(dataset), names, prompts)


def evaluation_prompts(evaluation: Any) -> Iterator[Any]:
    for dataset in evaluation.values() if isinstance(evaluation, dict) else [evaluation]:
        yield from (row["prompt"] for row in itertools.islice(dataset, STREAM_ROWS) if "prompt" in row)


def shortened(evaluation: Any) -> Any:
    """The script's own evaluation still runs when it is due, as it draws random numbers, but on a few rows."""
    if isinstance(evaluation, dict):
        return {name: shortened(dataset) for name, dataset in evaluation.items()}
    if isinstance(evaluation, Dataset):
        return evaluation.select(range(min(len(evaluation), HELDOUT_PROMPTS)), keep_in_memory=True)
    return evaluation.take(HELDOUT_PROMPTS) if hasattr(evaluation, "take") else evaluation


def in_style_of(example: Any, prompt: Any) -> Any:
    """A packet's prompt as the script's own would be: text becomes a user's message where they are chats."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) and not isinstance(example, str) else prompt


def encode(trainer: Any, prompt: Any, environment: str | None = None) -> list[int]:
    templating = trainer.processing_class
    tokenizer = getattr(templating, "tokenizer", templating)
    if not isinstance(prompt, str):
        tools = (getattr(trainer, "_env_tools", None) or {}).get(environment, getattr(trainer, "tools", None))
        keywords = {"chat_template": getattr(trainer, "chat_template", None), "tools": tools or None}
        keywords |= getattr(trainer.args, "chat_template_kwargs", None) or {}
        messages = prompt if templating is tokenizer else list(map(_in_parts, prompt))
        prompt = templating.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **keywords)
        if templating is tokenizer:  # a processor adds special tokens to its template's text
            return list(tokenizer(prompt, add_special_tokens=False)["input_ids"])
    tokens = list(tokenizer(prompt, add_special_tokens=release() > (0, 24))["input_ids"])
    doubled = tokens[:2] == [tokenizer.bos_token_id] * 2  # the text was templated already
    return list(tokenizer(prompt, add_special_tokens=False)["input_ids"]) if doubled else tokens


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    """As a processor's template reads it."""
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


@dataclass(frozen=True)
class ShortRun:
    job: splits.Schedule
    updates: int
    split_after: int
    kind: splits.Kind
    cut: list[int] | None  # the rows that it keeps
    events: Events
    notes: list[str]


def prompts_per_generation(config: Any) -> int:
    return int(config.generation_batch_size // config.num_generations)


def plan(config: Any, rows: Rows, options: Options, has_own_scheduler: bool, scales_loss: bool) -> ShortRun:
    job = _real_job(config, rows.count)
    splits.require_room(job, options)
    wanted, sync = job.hardest(), events.sync_before_a_checkpoint(config, job)
    has_epochs = job.epoch_updates < job.updates
    earliest = max(_SETTLING_UPDATES if scales_loss else 2, sync if sync <= splits.SHORT_EPOCH else 0)

    def attempt(schedule: splits.Schedule, cut: list[int] | None) -> tuple[int, int, splits.Schedule, list[int] | None]:
        split_after = options.split_after or schedule.split_like(wanted, earliest)
        names = rows.names and ([rows.names[row] for row in cut] if cut else rows.names)
        telling = _first_reshuffled_update(config, schedule, split_after, names or list(range(len(cut or ()))))
        firsts = [schedule.epoch_updates] * has_epochs + [events.warmup_of(config, job) + 1]
        reached = [first + 1 for first in firsts if first <= splits.SHORT_EPOCH]
        is_long = job.updates > events.LONG_JOB  # it needs an update for its events, and one after them
        return max(telling, split_after + 1 + is_long, *reached), split_after, schedule, cut

    attempts = []
    if (
        (wanted.past_epoch or (has_epochs and not options.updates))
        and job.epoch_updates > splits.SHORT_EPOCH
        and not options.split_after
    ):
        for rollouts in _cut_sizes(job):
            kept = _frozen_cut(rows, rollouts * prompts_per_generation(config))
            attempts.append(attempt(dataclasses.replace(job, rollouts_per_epoch=rollouts), kept))
    updates, split_after, schedule, cut = min(attempts or [attempt(job, None)], key=lambda found: found[0])
    updates, split_after = splits.settle(job, options, split_after, updates)

    notes = splits.describe(job, schedule, updates, split_after)
    if not job.checkpoints:
        notes.append("The job itself writes no checkpoint before its end; see `save_strategy` and `save_steps`.")
    if cut:
        notes.append(
            f"To get past an epoch quickly it trains on {len(cut)} of the {rows.count} rows, under the job's own "
            f"schedule of {job.updates} updates."
        )
    brought = events.bring_forward(config, job, schedule, updates, split_after, has_own_scheduler)
    return ShortRun(job, updates, split_after, schedule.kind_of(split_after), cut, brought, notes + brought.notes)


def _real_job(config: Any, rows: int | None) -> splits.Schedule:
    rollouts = None if rows is None else rows // prompts_per_generation(config)
    if rollouts == 0:
        raise RecorderError(
            f"the script would never train: a generation takes {prompts_per_generation(config)} prompts, and the data "
            f"set has {rows}. Add rows, or lower the batch size."
        )
    if rollouts is None and config.max_steps <= 0:
        raise RecorderError("an iterable data set has no length, so the job needs `max_steps`.")
    parts = config.steps_per_generation * config.num_iterations
    job = splits.Schedule(config.max_steps, range(0), rollouts, parts, config.gradient_accumulation_steps)
    updates = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * job.epoch_updates)
    job, as_evaluated = dataclasses.replace(job, updates=updates), config.save_strategy == "best"
    when = (config.eval_strategy, config.eval_steps) if as_evaluated else (config.save_strategy, config.save_steps)
    every = 1 if getattr(config, "enable_jit_checkpoint", False) else events.interval(*when, job)  # on a signal
    return dataclasses.replace(job, checkpoints=range(every, updates, every) if every else range(0))


def _cut_sizes(job: splits.Schedule) -> list[int]:
    """In generations. The epoch's last update keeps as many micro-batches as it has in the job."""
    whole = job.rollouts_per_epoch or 0
    fewest = max(2, math.ceil(3 * job.update_parts / job.rollout_parts))
    alike = (size for size in range(fewest, whole) if (whole - size) * job.rollout_parts % job.update_parts == 0)
    return list(itertools.islice(alike, _CUTS_TRIED))


def _frozen_cut(rows: Rows, size: int) -> list[int]:
    """Spread over the data set, which may be sorted by source or difficulty."""
    count = rows.count or 0
    if rows.names:
        distinct = {name: row for row, name in enumerate(rows.names)}
        if len(distinct) >= size:
            return sorted(distinct[name] for name in sorted(distinct)[:size])
    return [place * count // size for place in range(size)]


def _first_reshuffled_update(config: Any, schedule: splits.Schedule, split_after: int, names: list[Any]) -> int:
    """The first update after the split whose prompts tell the right epoch's order from that of a restarted shuffle.

    With few rows, two orders may begin alike by chance, and a run that ended there would pass for the wrong reason.
    """
    epochs_done, within = divmod(split_after, schedule.epoch_updates)
    if not (epochs_done and config.shuffle_dataset and names and schedule.rollouts_per_epoch):
        return 0
    generator, size = torch.Generator().manual_seed(config.seed), prompts_per_generation(config)
    orders: list[list[Any]] = []
    begun = math.ceil(within * schedule.update_parts / schedule.rollout_parts)
    first = epochs_done * schedule.rollouts_per_epoch + begun
    for rollout in range(first, first + _ROLLOUTS_COMPARED):
        epoch, place = divmod(rollout, schedule.rollouts_per_epoch)
        while len(orders) <= epoch:
            orders.append([names[row] for row in torch.randperm(len(names), generator=generator).tolist()])
        batch = slice(place * size, (place + 1) * size)
        if orders[epoch][batch] != orders[epoch - epochs_done][batch]:
            return epoch * schedule.epoch_updates + place * schedule.rollout_parts // schedule.update_parts + 1
    return 0
