"""The keys of a recipe, their defaults and their ranges.

These are plain dataclasses, so that a worker needs no validation library; `rlqual.recipe.loading` checks them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from rlqual.errors import InputError
from rlqual.evidence.codec import from_json
from rlqual.guard.stalls import STALL_SECONDS
from rlqual.text import suggest

Value = TypeVar("Value")


def _key(default: Value, **limits: float) -> Value:
    return field(default=default, metadata=limits)


@dataclass(frozen=True)
class Lora:
    rank: int = _key(8, ge=1)
    alpha: float = _key(16.0, gt=0)
    targets: tuple[str, ...] = ()  # module names; none means every linear layer but the head
    path: str | None = None  # a saved adapter to go on training


@dataclass(frozen=True)
class Model:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str = "main"
    sha256: str | None = None  # pins the weight files
    dtype: Literal["float32", "bfloat16"] = "float32"  # of the forward pass; trained weights stay float32
    loops: int | None = _key(None, ge=1, le=64)  # None: the model's own number
    loop_layers: tuple[int, int] | None = None  # first and last layer of the damped loop
    lora: Lora | None = None


@dataclass(frozen=True)
class Scoring:
    random: bool = False  # the reward may differ between calls, as a judge model's does
    timeout_seconds: float = _key(600.0, gt=0)


@dataclass(frozen=True)
class Sampling:
    samples_per_prompt: int = _key(8, ge=1)
    temperature: float = _key(0.9, gt=0)
    top_p: float = _key(1.0, gt=0, le=1)
    top_k: int = _key(0, ge=0)
    max_new_tokens: int = _key(24, ge=1)
    stop_tokens: tuple[str | int, ...] = ()  # besides the model's own end tokens
    own_weights: bool = False
    lag: int = _key(0, ge=0, le=16)  # in rollout batches
    candidates: int = _key(128, ge=1)  # recorded per token, for score centering


@dataclass(frozen=True)
class Training:
    updates: int = _key(3, ge=2)
    prompts_per_update: int = _key(4, ge=1)
    split_after: int = _key(2, ge=1)
    seed: int = _key(42, ge=0, lt=2**32)
    micro_batch: int = _key(16, ge=1)  # samples in one forward pass of one worker
    updates_per_rollout: int = _key(1, ge=1)
    shuffle: bool = False
    deterministic: bool = True
    layout: Literal["auto", "padded"] = "auto"  # auto packs shared prefixes where the architecture allows
    replay: bool = True  # run the replay, which the model and reward replays need
    source_sha256: str | None = None  # pins rlqual's source


@dataclass(frozen=True)
class Optimizer:
    name: Literal["adamw", "sgd"] = "adamw"
    lr: float = _key(1e-6, ge=0)
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = _key(1e-8, gt=0)
    weight_decay: float = _key(0.1, ge=0)
    clip_norm: float | None = _key(0.1, gt=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_updates: int = _key(0, ge=0)


@dataclass(frozen=True)
class Objective:
    name: Literal["grpo", "rltt"] = "grpo"
    aggregation: Literal["token_mean", "sample_mean", "prompt_mean", "constant", "microbatch_token_mean"] = "token_mean"
    constant_length: int | None = _key(None, ge=1)  # None: sampling.max_new_tokens
    client_weighting: bool = False
    mask_truncated: bool = False
    baseline: Literal["group_mean", "leave_one_out"] = "group_mean"
    std: Literal["group_sample", "group_population", "batch_sample", "leave_one_out_sample", "none"] = "group_sample"
    std_eps: float = _key(1e-6, ge=0)
    clip_low: float = _key(0.2, ge=0, le=1)
    clip_high: float = _key(0.2, ge=0)
    dual_clip: float | None = _key(None, gt=1)
    kl_beta: float = _key(0.001, ge=0)
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    kl_times_ratio: bool = False
    entropy_coef: float = 0.0
    importance: Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = "none"
    importance_low: float = _key(0.0, ge=0)
    importance_high: float = _key(2.0, gt=0)
    score_centering: Literal["none", "tis", "mis"] | None = None  # None: the clipped surrogate
    tis_cap: float = _key(2.0, gt=0)
    mis_bounds: tuple[float, float] = (0.5, 5.0)
    loop_weights: Literal["uniform", "progressive", "last", "exit_pdf", "learned"] = "uniform"
    loop_alpha: float = 1.0  # the power of `progressive`
    loop_tau: float = _key(1.0, gt=0)  # the temperature of `learned`
    detach_exit_pdf: bool = False


@dataclass(frozen=True)
class Evaluation:
    samples_per_prompt: int = _key(16, ge=1)  # held-out samples before and after, for `convergence`


@dataclass(frozen=True)
class Workers:
    count: int = _key(1, ge=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    address: str | None = None
    sharding: Literal["none", "fsdp2"] = "none"
    wait_seconds: float = _key(120.0, gt=0)  # for a cluster's resources
    timeout_seconds: float | None = _key(None, gt=0)  # for each phase
    stall_seconds: float = _key(STALL_SECONDS, gt=0)  # for which a phase may make no progress


@dataclass(frozen=True)
class Arm:
    """Everything that one arm runs with."""

    model: Model = Model()
    packet: str = "sums"
    reward: str = "last-number"
    scoring: Scoring = Scoring()
    shaping: dict[str, Any] = field(default_factory=dict)  # see rlqual.rewards.shaping
    sampling: Sampling = Sampling()
    training: Training = Training()
    optimizer: Optimizer = Optimizer()
    objective: Objective = Objective()
    evaluation: Evaluation = Evaluation()
    workers: Workers = Workers()
    require: tuple[str, ...] = ()
    allow_unmeasured: tuple[str, ...] = ()
    accept: dict[str, str] = field(default_factory=dict)  # by gate: the reason to launch although it fails


@dataclass(frozen=True)
class Recipe:
    """A resolved recipe: every arm with every key, and paths made absolute."""

    name: str
    arms: dict[str, Arm]


def recipe_from_json(document: dict[str, Any]) -> Recipe:
    try:
        return from_json(document, Recipe)
    except ValueError as error:
        raise InputError(f"run.json does not hold a resolved recipe ({error}). Start a new run.") from None


def gate_problems(
    require: Sequence[str], allow_unmeasured: Sequence[str], accept: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Of the keys that name gates, in a recipe, a check file or a command: each key, and what to say after its name."""
    if not (require or allow_unmeasured or accept):
        return
    from rlqual.gates.table import GATE_NAMES  # it loads every gate, and most recipes name none

    for key, gates in (("require", require), ("allow_unmeasured", allow_unmeasured), ("accept", accept)):
        for name in gates:
            if name not in GATE_NAMES:
                hint = suggest(name, GATE_NAMES) or f" The gates are: {', '.join(GATE_NAMES)}."
                yield key, f"names `{name}`, which is no gate.{hint}"
    for name, reason in accept.items():
        if not reason.strip():
            yield "accept", f"needs a reason for `{name}`, which the receipt carries."
