"""A packet's files: what they hold, where they are found, and how they are checked against their manifest.

The files spell the same data one way, whatever the source: names in lower case, the answer as text under "answer",
and no empty field. The manifest's `fields` notes what that changed, so that the reward gets what the source held.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.packets.candidates import Candidate
from rlqual.packets.rows import BadRow, Row, as_prompt, as_text, neutral, parse_column, plain, prompt_id, to_json
from rlqual.text import suggest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train.jsonl", "heldout.jsonl")
MAX_FILE_BYTES = 256 * 2**20
_SHIPPED = Path(__file__).resolve().parent
_REFREEZE = "Restore the file, or make a new packet with `rlqual freeze`."
_CONVERTED = " Only its line endings differ: if Git converted them, mark the packet `-text` in .gitattributes."


@dataclass(frozen=True)
class Packet:
    folder: Path
    train: list[Row]
    heldout: list[Row]
    manifest: dict[str, Any]
    sha256: str
    """Of everything that reaches a model or a reward; the source's name and format play no part."""


def locate_packet(name_or_path: str, base: Path = _SHIPPED) -> Path:
    """The packet of that name under `base`, else the shipped one. A resolved recipe's packet needs no `base`."""
    shipped = {manifest.parent.name: manifest.parent for manifest in _SHIPPED.glob(f"*/{MANIFEST}")}
    try:
        folder = (base / Path(name_or_path).expanduser()).resolve()
        if (folder / MANIFEST).exists():
            return folder
        is_file, is_folder = folder.is_file(), folder.is_dir()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"packet: `{name_or_path}` is not a usable path ({error}).") from None
    if name_or_path in shipped:
        return shipped[name_or_path]
    if is_file and (folder.parent / MANIFEST).exists() and folder.name in (MANIFEST, *SPLITS):
        raise InputError(f"packet: {folder} is one file of a packet. Name its folder, {folder.parent}.")
    if is_file:
        raise InputError(f"packet: {folder} is a file. Freeze it first: `rlqual freeze {folder} --out DIR`.")
    if is_folder:
        raise InputError(f"packet: {folder} has no {MANIFEST}. Make a packet with `rlqual freeze`.")
    raise InputError(
        f"packet: `{name_or_path}` is neither shipped ({', '.join(sorted(shipped))}) nor a folder at {folder}."
        f"{suggest(name_or_path, shipped)} Make it from your prompts with `rlqual freeze FILE --out {name_or_path}`."
    )


def load_packet(folder: Path) -> Packet:
    """Reads a packet, and refuses one that differs from its manifest."""
    manifest = _read_manifest(folder / MANIFEST)
    seen: dict[str, str] = {}
    train, heldout = (_read_split(folder / name, manifest, seen) for name in SPLITS)
    columns = sorted({name for row in train + heldout for name in row.fields})
    for row in train + heldout:
        row.fields.update({name: None for name in columns if name not in row.fields})
    identity = json.dumps([manifest["sha256"], manifest.get("fields", {})], sort_keys=True)
    return Packet(folder, train, heldout, manifest, hashlib.sha256(identity.encode()).hexdigest())


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path}: the packet lacks this file. {_REFREEZE}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Freeze fewer rows.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = plain(json.loads(_read(path)), -3)  # a row's values may lie three levels further down here
    except (ValueError, RecursionError, BadRow) as error:
        raise InputError(f"{path}: not a readable manifest ({error}). {_REFREEZE}") from None
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        raise InputError(f"{path}: not a packet's manifest, as it has no `format_version`. {_REFREEZE}")
    if manifest["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path}: format_version is {manifest['format_version']!r}, and this rlqual reads {FORMAT_VERSION}. "
            "Upgrade rlqual, or freeze the packet again."
        )
    hashes, fields = manifest.get("sha256"), manifest.get("fields", {})
    if not isinstance(hashes, dict) or not all(isinstance(hashes.get(name), str) for name in SPLITS):
        raise InputError(f"{path}: `sha256` must hold the hashes of {' and '.join(SPLITS)}. {_REFREEZE}")
    for name, kind in (("source_names", str), ("source_values", dict)):
        table = fields.get(name, {}) if isinstance(fields, dict) else None
        if not isinstance(table, dict) or not all(isinstance(item, kind) for item in table.values()):
            raise InputError(f"{path}: `fields` is damaged. {_REFREEZE}")
    return manifest


def _read_split(path: Path, manifest: dict[str, Any], seen: dict[str, str]) -> list[Row]:
    content = _read(path)
    found, frozen = hashlib.sha256(content).hexdigest(), manifest["sha256"][path.name]
    if found != frozen:
        only_line_ends = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest() == frozen
        hint = _CONVERTED if only_line_ends else ""
        raise InputError(
            f"{path}: changed since it was frozen (SHA-256 {found[:12]}, manifest {frozen[:12]}).{hint} {_REFREEZE}"
        )
    rows = []
    for number, line in enumerate(content.splitlines(), 1):
        where = f"{path}, line {number}"
        try:
            row = restore(json.loads(line), manifest.get("fields", {}))
        except (ValueError, RecursionError, BadRow) as error:
            raise InputError(f"{where}: not a packet's row ({error}). {_REFREEZE}") from None
        if seen.setdefault(row.id, where) != where:
            raise InputError(f"{where}: repeats the prompt of {seen[row.id]}. {_REFREEZE}")
        rows.append(row)
    if not rows:
        raise InputError(f"{path}: has no rows. {_REFREEZE}")
    return rows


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
