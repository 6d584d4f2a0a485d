"""What a log yields: launches, whose every value knows its line, and the framework that their keys belong to."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from rlqual.launchlogs.series import Series

SLIME_FAMILY = ("slime", "miles", "vime")

_VERL_KEYS = {"data.train_files", "trainer.total_epochs", "algorithm.adv_estimator", "trainer.default_local_dir"}
_NEMO_KEYS = {"grpo.num_prompts_per_step", "policy.model_name", "checkpointing.checkpoint_dir"}


class Origin(StrEnum):
    PRINTED = "printed"  # the framework resolved it
    DECLARED = "declared"  # a command asked for it
    UNKNOWN = "unknown"  # a command or a file left it to a variable, or masked it; the value is that text


@dataclass(frozen=True, slots=True)
class Setting:
    value: Any
    line: int
    origin: Origin = Origin.PRINTED


@dataclass
class Config:
    """Settings under full dotted keys, and what was wrong with the block they came from."""

    settings: dict[str, Setting] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any, line: int, origin: Origin = Origin.PRINTED) -> None:
        if isinstance(value, dict) and value:
            for name, item in value.items():
                self.put(f"{key}.{name}", item, line, origin)
            return
        self.settings[key] = Setting(value, line, origin)

    def damaged(self, reason: str) -> None:
        if len(self.damage) < 5 and reason not in self.damage:
            self.damage.append(reason)


@dataclass(eq=False)
class Launch:
    framework: str
    first_line: int
    last_line: int
    source: str = "none"  # or "command", "trainer-state", "declaration", or one of those that `whole` names
    config: dict[str, Setting] = field(default_factory=dict)
    facts: dict[str, Setting] = field(default_factory=dict)
    steps: Series = field(default_factory=Series)
    rollouts: Series = field(default_factory=Series)  # metrics that count rollouts, where those are not steps
    initial_validation: dict[str, float] = field(default_factory=dict)
    pid: int | None = None
    started: str | None = None  # as printed, in an unknown time zone
    name: str | None = None  # the arm, where the file itself names one
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def whole(self) -> bool:
        """Whether a key that is missing here was missing from the run too."""
        return self.source in ("printed", "file", "wandb", "recipe") and not self.damage


@dataclass
class Log:
    path: str
    sha256: str
    size: int  # the bytes that the digest covers; a growing file has more by now
    launches: list[Launch]
    notes: list[str] = field(default_factory=list)
    lines_of: str | None = None  # for a folder, the file in it that line numbers count; 0 is no line
    secrets: set[str] = field(default_factory=set)  # that the text of a small file shows, in a config or not


def identify(keys: Collection[str]) -> str | None:
    sections = {key.partition(".")[0] for key in keys if "." in key}
    if "actor_rollout_ref" in sections:
        return "verl"
    if {"generator", "trainer"} <= sections:
        return "skyrl"
    if any(key in keys for key in _VERL_KEYS):
        return "verl"
    if any(key in keys for key in _NEMO_KEYS) or {"grpo", "policy"} <= sections:
        return "nemo-rl"
    if "rollout_batch_size" in keys or "n_samples_per_prompt" in keys:
        return slime_fork(keys)
    if "num_generations" in keys or "per_device_train_batch_size" in keys:
        return "trl"
    return None


def slime_fork(keys: Collection[str]) -> str:
    """The forks keep slime's table, and add flags that carry their own name or their engine's."""
    words = {word for key in keys for word in key.split("_")}
    if "miles" in words:
        return "miles"
    return "vime" if "vime" in words or ("vllm" in words and "sglang" not in words) else "slime"


def family(framework: str) -> str:
    """Frameworks of one family share their keys."""
    return "slime" if framework in SLIME_FAMILY else framework
