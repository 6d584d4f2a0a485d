"""Where each record lies in a run folder."""

from dataclasses import dataclass
from pathlib import Path

REPLAY = "replay"  # in a phase's folder; it holds one folder for each worker
FIRST_RESUME = "first-resume"  # beside the phases, where the resume was launched twice


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def header(self) -> Path:
        return self.path / "run.json"

    def plan(self, arm: str) -> Path:
        return self.path / "evidence" / arm / "plan.json"

    def phase(self, arm: str, phase: str) -> Path:
        return self.path / "evidence" / arm / phase

    def outcome(self, arm: str, phase: str) -> Path:
        return self.phase(arm, phase) / "outcome.json"

    def checkpoints(self, arm: str) -> Path:
        return self.path / "checkpoints" / arm

    def snapshots(self, arm: str, phase: str) -> Path:
        return self.checkpoints(".snapshots") / arm / phase  # no arm's name begins with a dot


@dataclass(frozen=True)
class WorkerFolder:
    path: Path

    @classmethod
    def of(cls, phase_folder: Path, rank: int) -> "WorkerFolder":
        return cls(phase_folder / f"rank-{rank}")

    def record(self, name: str, index: int | None = None) -> Path:
        return self.path / (f"{name}.json" if index is None else f"{name}-{index:04}.json")

    def arrays(self, name: str, index: int) -> Path:
        return self.record(name, index).with_suffix(".safetensors")

    def indices(self, name: str) -> list[int]:
        numbers = (path.stem.removeprefix(f"{name}-") for path in self.path.glob(f"{name}-*.json"))
        return sorted(int(number) for number in numbers if number.isascii() and number.isdigit())
