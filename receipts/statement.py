"""What a receipt says: an in-toto Statement whose subjects are a folder's files, and whose predicate is a verdict."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlqual.files import strict_json
from rlqual.text import suggest

RECEIPT = "receipt.dsse.json"
SUMS = "SHA256SUMS"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
PREDICATE_TYPES = {"qualification": "urn:rlqual:qualification:v1", "comparison": "urn:rlqual:comparison:v1"}
_STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
_CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Statement:
    kind: str
    digests: dict[str, str]  # SHA-256 by path within the folder
    predicate: dict[str, Any]

    def to_bytes(self) -> bytes:
        document = {
            "_type": _STATEMENT_TYPE,
            "subject": [{"name": name, "digest": {"sha256": self.digests[name]}} for name in sorted(self.digests)],
            "predicateType": PREDICATE_TYPES[self.kind],
            "predicate": strict_json(self.predicate),
        }
        return json.dumps(document, allow_nan=False).encode()

    @classmethod
    def from_bytes(cls, payload: bytes) -> "Statement":
        """Raises ValueError, which says what is wrong."""
        kinds = {predicate_type: kind for kind, predicate_type in PREDICATE_TYPES.items()}
        try:
            document = json.loads(payload)
            if document["_type"] != _STATEMENT_TYPE or document["predicateType"] not in kinds:
                raise ValueError(f"this rlqual does not read statements of type {document['predicateType']!r}")
            digests = {subject["name"]: subject["digest"]["sha256"] for subject in document["subject"]}
            if not all(isinstance(name, str) and re.fullmatch("[0-9a-f]{64}", digests[name]) for name in digests):
                raise ValueError("a subject lacks a name or a SHA-256")
            if not digests or len(digests) != len(document["subject"]):
                raise ValueError("it lists no file, or one file twice")
            return cls(kinds[document["predicateType"]], digests, {**document["predicate"]})
        except (KeyError, TypeError, RecursionError):
            raise ValueError("it is not an in-toto statement") from None

    def sums(self) -> bytes:
        """As `sha256sum` prints them, escapes included."""
        lines = []
        for name in sorted(self.digests):
            escaped = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
            mark = "\\" if escaped != name else ""
            lines.append(f"{mark}{self.digests[name]}  {escaped}\n")
        return os.fsencode("".join(lines))


@dataclass
class Listing:
    files: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)  # entries that cannot be evidence, each with the reason


def list_evidence(folder: Path) -> Listing:
    """Everything in the folder but the receipt, its sums and the checkpoints. No link is followed."""
    listing = Listing()
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(folder / prefix) as entries:
                for entry in entries:
                    name = prefix + entry.name
                    if entry.is_symlink():
                        listing.refused[name] = "is a link, and links are not followed"
                    elif entry.is_dir():
                        if name != _CHECKPOINTS:
                            pending.append(f"{name}/")
                    elif not entry.is_file():
                        listing.refused[name] = "is not a regular file"
                    elif name not in (RECEIPT, SUMS):
                        listing.files.add(name)
        except OSError as error:
            listing.refused[prefix or "."] = f"cannot be listed: {error.strerror}"
    return listing


def verdict_problems(predicate: dict[str, Any], require: Sequence[str], strict: bool = False) -> Iterator[str]:
    gates = predicate.get("gates")
    if not isinstance(gates, list) or not all(map(_is_result, gates)):
        yield "the receipt's gate results are malformed"
        return
    failed = [result for result in gates if result["status"] == "fail" and result["gate"] not in accepted(predicate)]
    if (verdict := predicate.get("verdict")) != "qualified":
        first = f": {failed[0]['gate']} failed in arm {failed[0]['arm']}" if failed else ""
        yield f"the verdict is {verdict}, not qualified{first}"
    elif failed or not any(result["status"] == "pass" for result in gates):
        yield "the verdict is qualified, but the receipt's own gate results do not bear that out"
    names = {result["gate"] for result in gates}
    if strict:
        require = [*(result["gate"] for result in gates if result["gate"] != "convergence"), *require]
    for gate in dict.fromkeys(require):
        if gate not in names:
            yield f"the required gate {gate} is not in this receipt.{suggest(gate, names)}"
            continue
        for arm in dict.fromkeys(result["arm"] for result in gates):
            statuses = {result["status"] for result in gates if (result["arm"], result["gate"]) == (arm, gate)}
            if statuses != {"pass"}:
                status = min(statuses - {"pass"}, default="absent")
                yield f"the required gate {gate} did not pass in arm {arm}: its status is {status}"


def not_measured(predicate: dict[str, Any]) -> list[str]:
    gates = predicate.get("gates")
    results = filter(_is_result, gates if isinstance(gates, list) else [])
    return list(dict.fromkeys(result["gate"] for result in results if result["status"] == "unmeasured"))


def waived(predicate: dict[str, Any]) -> list[str]:
    gates = predicate.get("waived")
    return list(map(str, gates)) if isinstance(gates, list) else []


def accepted(predicate: dict[str, Any]) -> dict[str, str]:
    """By gate: the reason to launch although it failed."""
    reasons = predicate.get("accepted")
    return reasons if isinstance(reasons, dict) else {}


def _is_result(result: object) -> bool:
    return isinstance(result, dict) and all(isinstance(result.get(key), str) for key in ("arm", "gate", "status"))
