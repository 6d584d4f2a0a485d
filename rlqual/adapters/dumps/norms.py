"""A gradient-norm dump is one bare number, so its path must say which step it belongs to."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Norm:
    rollout: int | None
    step: int
    critic: bool
    value: float


def read_norm(path: Path, value: float) -> Norm:
    """`{rollout_id}` comes before `{step_id}`, unless the words `rollout` and `step` say otherwise."""
    folder = path.parent.name if re.fullmatch(r"(?i)(rollout\D{0,4})?\d+", path.parent.name) else ""
    numbers = re.findall(r"\d+", path.stem)
    name = path.stem if len(numbers) > 1 else f"{folder}/{path.stem}"
    numbers = re.findall(r"\d+", name)[-2:]
    worded = [re.search(rf"(?i){word}(?:_id)?[-_=]?(\d+)", name) for word in ("rollout", "step")]
    if all(worded):
        numbers = [found[1] for found in worded if found]
    rollout, step = [*map(int, numbers), 0][:2] if numbers else (None, 0)
    return Norm(rollout, step or 0, "critic" in path.as_posix().lower(), value)
