"""Rows as a packet's files hold them.

The files spell the same data one way, whatever the source: names in lower case, the answer as text under "answer",
and no empty field. The manifest's `fields` notes what that changed, so that the reward gets what the source held.
"""

import json
from typing import Any

from rlqual.packets.rows import Row, as_prompt, prompt_id
from rlqual.packets.selection import Candidate
from rlqual.packets.values import BadRow, as_text, neutral, parse_column, plain, to_json


def store(chosen: list[Candidate], answer_field: str | None, typed: bool) -> tuple[list[bytes], dict[str, Any]]:
    """The packet's lines, and the manifest's `fields`."""
    names = _stored_names(chosen)
    source = {ours: [each.others.get(theirs) for each in chosen] for theirs, ours in names.items()}
    if not typed:
        source = {name: parse_column(cells) or cells for name, cells in source.items()}
    written = {name: _spelled_one_way(values) for name, values in source.items()}
    if answer_field is not None:
        source["answer"] = [each.answer for each in chosen]
        written["answer"] = list(map(as_text, _spelled_one_way(source["answer"])))
        if answer_field.isidentifier():
            names[answer_field] = "answer"
    rows = [
        {name: values[at] for name, values in written.items() if values[at] is not None} | {"prompt": each.prompt}
        for at, each in enumerate(chosen)
    ]
    fields: dict[str, Any] = {
        "source_names": {ours: theirs for theirs, ours in names.items() if ours != theirs},
        "answer_is_json": answer_field is not None and not any(isinstance(each.answer, str) for each in chosen),
    }
    if changed := _changed_values(source, [restore(row, fields) for row in rows]):
        fields["source_values"] = changed
    return [f"{to_json(row)}\n".encode() for row in rows], fields


def restore(record: Any, fields: dict[str, Any]) -> Row:
    if not isinstance(record, dict) or "prompt" not in record:
        raise BadRow("it has no `prompt`")
    values = plain(record)
    prompt = as_prompt(values.pop("prompt"))
    row_id = prompt_id(prompt)
    if fields.get("answer_is_json") and isinstance(values.get("answer"), str):
        values["answer"] = json.loads(values["answer"])
    values |= fields.get("source_values", {}).get(row_id, {})
    for ours, theirs in fields.get("source_names", {}).items():
        values.setdefault(theirs, values.get(ours))
    return Row(row_id, prompt, values)


def is_sound(fields: Any) -> bool:
    """Whether `restore` can use a manifest's `fields`."""

    def holds(table: Any, kind: type) -> bool:
        return isinstance(table, dict) and all(isinstance(item, kind) for item in table.values())

    if not isinstance(fields, dict):
        return False
    return holds(fields.get("source_names", {}), str) and holds(fields.get("source_values", {}), dict)


def _stored_names(chosen: list[Candidate]) -> dict[str, str]:
    """By the source's name. Two that differ only in case keep theirs."""
    names = sorted({name for each in chosen for name in each.others})
    taken = [name.lower() for name in names] + ["prompt", "answer"]
    return {name: name.lower() if taken.count(name.lower()) == 1 else name for name in names}


def _spelled_one_way(values: list[Any]) -> list[Any]:
    if (parsed := parse_column(values)) is not None:
        return list(map(neutral, parsed))
    return [None if value in (None, "") else as_text(value) for value in values]


def _changed_values(source: dict[str, list[Any]], restored: list[Row]) -> dict[str, dict[str, Any]]:
    """By row and field, each value of the source that the files alone do not give back."""
    changed: dict[str, dict[str, Any]] = {}
    for name, values in source.items():
        lost = not any(name in row.fields for row in restored)
        for row, value in zip(restored, values, strict=True):
            if lost or to_json(row.fields.get(name)) != to_json(value):
                changed.setdefault(row.id, {})[name] = value
    return changed
