"""Rows as a packet's files hold them.

The files spell the same data one way, whatever the source: names in lower case, and the answer as text under
"answer". The manifest's `fields` notes what that changed, so that a reward written for the source still fits.
"""

import json
from typing import Any

from rlqual.packets.prompts import as_prompt
from rlqual.packets.rows import Row, prompt_id
from rlqual.packets.selection import Candidate
from rlqual.packets.values import BadRow, as_text, from_text, plain, to_json


def store(chosen: list[Candidate], answer_field: str | None, typed: bool) -> tuple[list[bytes], dict[str, Any]]:
    """The packet's lines, and the manifest's `fields`."""
    names = sorted({name for each in chosen for name in each.others})
    taken = [name.lower() for name in names] + ["prompt", "answer"]
    stored = {name: name.lower() if taken.count(name.lower()) == 1 else name for name in names}
    rows = [{stored[name]: value for name, value in each.others.items()} for each in chosen]
    if not typed:
        _infer_types(rows)
    for row, each in zip(rows, chosen, strict=True):
        row["prompt"] = each.prompt
        if answer_field is not None:
            row["answer"] = as_text(each.answer)
    if answer_field is not None and answer_field.isidentifier():
        stored[answer_field] = "answer"
    fields = {
        "source_names": {ours: theirs for theirs, ours in stored.items() if ours != theirs},
        "answer_is_json": answer_field is not None and not any(isinstance(each.answer, str) for each in chosen),
    }
    filled = ({name: value for name, value in row.items() if value is not None} for row in rows)
    return [f"{to_json(row)}\n".encode() for row in filled], fields


def restore(record: Any, fields: dict[str, Any]) -> Row:
    if not isinstance(record, dict) or "prompt" not in record:
        raise BadRow("it has no `prompt`")
    values = plain(record)
    prompt = as_prompt(values.pop("prompt"))
    if fields.get("answer_is_json") and isinstance(values.get("answer"), str):
        values["answer"] = json.loads(values["answer"])
    for ours, theirs in fields.get("source_names", {}).items():
        values.setdefault(theirs, values.get(ours))
    return Row(prompt_id(prompt), prompt, values)


def _infer_types(rows: list[dict[str, Any]]) -> None:
    """A table's column holds numbers, lists and so on if none of its cells is other text."""
    for name in rows[0]:
        values = [from_text(row[name]) if row[name] else None for row in rows]
        if not any(isinstance(value, str) for value in values):
            for row, value in zip(rows, values, strict=True):
                row[name] = value
