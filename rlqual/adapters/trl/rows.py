"""The script's rows: their digest, their prompts' names, and their tokens by the tokenizer alone."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from rlqual.capture.prompts import HELDOUT_PROMPTS, canonical, name_of, undisturbed_generators
from rlqual.guard import tracer

STREAM_ROWS = 256  # of an iterable data set, only these first ones are read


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


def encode(tokenizer: Any, template_keywords: dict[str, Any], prompt: Any) -> list[int]:
    if not isinstance(prompt, str):
        text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **template_keywords)
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])
    tokens = list(tokenizer(prompt)["input_ids"])
    doubled = tokens[:2] == [tokenizer.bos_token_id] * 2  # the text was templated already
    return list(tokenizer(prompt, add_special_tokens=False)["input_ids"]) if doubled else tokens
