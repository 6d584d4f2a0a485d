"""The catalogue's recipes and entries. Reading them needs no torch."""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from rlqual.errors import InputError
from rlqual.text import suggest

_FILES = ("reported.yaml", "further.yaml", "healthy.yaml", "jobs.yaml")

SAVED_ADAPTER = "<a saved adapter>"  # made when the catalogue runs

_REWARDS = Path(__file__).with_name("rewards.py")
_OVERLONG = {"max_response_length": 12, "overlong_buffer_length": 8, "overlong_buffer_penalty": 0.5}
_TWO_PER_ROLLOUT = {"training.updates_per_rollout": 2, "training.updates": 4, "training.split_after": 3}

# As overrides of `tiny`. Entries that name the same one share a healthy run.
RECIPES: dict[str, dict[str, Any]] = {
    "plain": {},
    # Sampling
    "temperature-1": {"sampling.temperature": 1.0},
    "temperature-0.7": {"sampling.temperature": 0.7},
    "own-sampler": {"sampling.own_weights": True},
    "two-stop-tokens": {"sampling.stop_tokens": [0], "objective.mask_truncated": True},  # 0 is hardly ever drawn
    "often-truncated": {
        "sampling.max_new_tokens": 3,
        "sampling.temperature": 2.0,
        "objective.mask_truncated": True,
        "training.prompts_per_update": 1,
        "training.seed": 1,  # an update with no completed sample follows one with signal
    },
    "filtered-centering": {"sampling.top_k": 8, "objective.score_centering": "tis", "objective.kl_beta": 0},
    # Data
    "shuffled-wrap": {"training.shuffle": True, "training.prompts_per_update": 8},
    "two-epochs": {"training.prompts_per_update": 6, "training.updates": 4, "training.split_after": 2},
    "padded": {"training.layout": "padded"},
    "two-workers": {
        "workers.count": 2,
        "training.prompts_per_update": 1,
        "sampling.samples_per_prompt": 8,
        "training.micro_batch": 3,  # with one each, a mean per worker would be a mean per micro-batch too
    },
    # Rewards
    "format-bonus": {"reward": f"{_REWARDS}:with_format_bonus"},
    "partly-unscored": {"reward": f"{_REWARDS}:unscored_when_short"},
    "flat-group": {"reward": f"{_REWARDS}:flat_on_sevens", "sampling.samples_per_prompt": 7, "objective.std_eps": 1e-4},
    "flat-step": {"reward": f"{_REWARDS}:flat_on_sevens", "training.prompts_per_update": 1, "objective.kl_beta": 0},
    "length-penalty": {"shaping": _OVERLONG},
    "lagged-length-penalty": {"shaping": _OVERLONG, "sampling.lag": 1},
    # Objectives
    "std-eps": {"objective.std_eps": 1e-4},
    "no-kl": {"objective.kl_beta": 0, "training.updates": 6},
    "sample-mean": {"objective.aggregation": "sample_mean", "objective.kl_beta": 0},
    "off-policy": {**_TWO_PER_ROLLOUT, "objective.clip_high": 0.28, "optimizer.lr": 3e-3},
    "rltt": {"objective.name": "rltt", "model.loops": 4},
    "learning": {"training.updates": 6, "optimizer.lr": 1e-2, "require": ["convergence"]},
    # Models and optimizers
    "lora": {"model.lora": {}},
    "saved-lora": {"model.lora.path": SAVED_ADAPTER},
    "bfloat16": {"model.dtype": "bfloat16", "optimizer.lr": 1e-6},
    "adam-eps": {"optimizer.eps": 1e-4},
    "low-rate": {"optimizer.lr": 1e-5},
    "cosine": {"optimizer.schedule": "cosine", "optimizer.lr": 1e-5},
    "off-policy-decay": {**_TWO_PER_ROLLOUT, "optimizer.schedule": "linear"},
    "warm-up": {"optimizer.warmup_updates": 2},
}


@dataclass(frozen=True)
class Entry:
    id: str
    summary: str
    recipe: str = ""  # a key of RECIPES; a job has none
    injection: str | None = None  # the module of `injections` that has a function named after this entry
    gates: list[str] = field(default_factory=list)  # one of these must fail; a healthy case has none
    thread: str | None = None
    job: Literal["trl", "loop"] | None = None  # what trains, if not the built-in trainer
    warning: str | None = None  # a pattern; a warning that matches it counts as a listed gate's failure does
    restart: bool = False  # a job's check is a quick one without it

    @property
    def is_fault(self) -> bool:
        return bool(self.gates or self.warning)

    @property
    def script(self) -> Path:
        """A job's file, which takes the id and `--healthy`."""
        return Path(__file__).with_name("jobs") / f"{self.job}_cases.py"

    @property
    def lacks_trl(self) -> bool:
        return self.job == "trl" and importlib.util.find_spec("trl") is None

    @property
    def overrides(self) -> dict[str, Any]:
        return {} if self.job else RECIPES[self.recipe]

    @property
    def parts(self) -> str | None:
        """As `Job.parts` takes it."""
        return self.injection and f"rlqual.faults.injections.{self.injection}:{self.id.replace('-', '_')}"

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "summary": self.summary,
            "overrides": self.overrides,
            "expected": self.gates,
            "thread": self.thread,
            "job": self.job,
            "expected_warning": self.warning,
        }


@functools.cache
def catalogue() -> dict[str, Entry]:
    """Faults first, then healthy cases."""
    listed = (fields for name in _FILES for fields in yaml.safe_load(Path(__file__).with_name(name).read_bytes()))
    entries = sorted((Entry(**fields) for fields in listed), key=lambda entry: not entry.is_fault)
    return {entry.id: entry for entry in entries}


def select(ids: Sequence[str]) -> list[Entry]:
    """The named entries in the catalogue's order, or all if none is named."""
    entries = catalogue()
    wanted = [name.strip().lower() for given in ids for name in given.split(",")]
    for name in wanted:
        if name not in entries:
            raise InputError(
                f"--only {name[:80]}: the catalogue has no such entry.{suggest(name[:80], entries)} "
                "`rlqual faults --list` shows them all."
            )
    return [entry for entry in entries.values() if not wanted or entry.id in wanted]
