"""The records that a driver and its workers save. Updates and rollouts count from 1; policy version 0 is the start."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from rlqual.evidence.declaration import Declaration

PHASES = ("continuous", "split", "resume")
ADDITIVE = ":+"  # between a fingerprint's dtype and its sum; those of version 1 lack the sign, and do not add up
BreakKind = Literal["error", "interrupt", "full disk", "own bug", "damage", "still running"]


@dataclass(frozen=True)
class RunHeader:
    """run.json, written before anything else."""

    name: str
    arms: list[str]
    started: str  # ISO 8601, UTC
    recipe: dict[str, Any] | None = None  # resolved: {"name": ..., "arms": {arm: every key}}
    command: list[str] | None = None  # for someone else's script


@dataclass(frozen=True)
class Inputs:
    """What a process holds before it trains."""

    hashes: dict[str, str] = field(default_factory=dict)  # SHA-256 by what was hashed: weights, source, script ...
    prompt_tokens: dict[str, list[int]] = field(default_factory=dict)  # by prompt id


@dataclass(frozen=True)
class Waivers:
    """What the user chose to go without."""

    allow_unmeasured: list[str] = field(default_factory=list)  # gates
    accept: dict[str, str] = field(default_factory=dict)  # by gate: the reason to launch although it fails
    quick: bool = False  # the continuous phase alone


@dataclass(frozen=True)
class ReferenceFile:
    """A user's own losses and estimators."""

    name: str
    sha256: str

    def __str__(self) -> str:
        return f"{self.name} (SHA-256 {self.sha256})"


@dataclass(frozen=True)
class Plan:
    """What the driver expects of one arm."""

    require: list[str] = field(default_factory=list)
    declared: Declaration | None = None  # None: a script's own workers declare it
    inputs: Inputs = field(default_factory=Inputs)
    pins: dict[str, str] = field(default_factory=dict)  # the user's, under the keys of `inputs.hashes`
    waivers: Waivers = field(default_factory=Waivers)
    reference: ReferenceFile | None = None


@dataclass(frozen=True)
class Outcome:
    """How a phase ended, as its driver saw it."""

    status: str  # finished, broken or skipped
    reason: str = ""
    seconds: float = 0.0
    kind: BreakKind = "error"  # of a phase that is broken


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    started: str


@dataclass(frozen=True)
class State:
    """Everything that a resume must bring back, as digests."""

    updates: int
    weights: dict[str, str]  # by tensor
    optimizer: dict[str, str]  # by "tensor:slot"
    reference: str | None  # the KL reference's weights
    parts: dict[str, str]  # scheduler, cursor, "rng.*", buffers and what the trainer names; short values in full


@dataclass(frozen=True)
class Start:
    """A worker, ready for its first update."""

    process: Process
    world_size: int
    device: str
    declared: Declaration
    inputs: Inputs
    settings: dict[str, Any]  # read back from live objects, under the dotted keys of the declaration
    state: State  # in the resume phase, as restored
    fingerprints: dict[str, str]  # of the weights in `state`, as `Update.state` has them
    python: str = ""  # the interpreter's path
    packages: dict[str, str] = field(default_factory=dict)  # versions, Python's among them


@dataclass(frozen=True)
class SamplerReport:
    """The sampler's model, as seen while it generated."""

    fingerprints: dict[str, str] = field(default_factory=dict)  # by tensor
    ran: list[str] = field(default_factory=list)  # the tensors whose modules ran
    settings: dict[str, Any] = field(default_factory=dict)  # as `Start.settings`
    later: list["SamplerReport"] = field(default_factory=list)  # further calls with other weights or settings
    engine: str = ""  # another program than the trainer's model, whose tensors need not all be readable
    probes: dict[str, list[float]] = field(default_factory=dict)  # of the tensors that an adapter is merged into

    @property
    def calls(self) -> list["SamplerReport"]:
        return [self, *self.later]


@dataclass(frozen=True)
class Merged:
    """The probes of a weight with its adapter added, as a sampler should hold it."""

    parts: list[str]  # the adapter's tensors
    values: list[float]
    tolerances: list[float]


@dataclass(frozen=True)
class Rollout:
    """One worker's share of a rollout batch. Its trajectories lie beside it."""

    index: int
    after_update: int  # updates done when it was recorded
    policy_version: int  # updates in the weights that the sampler claims
    sampler: SamplerReport | None = None
    cast: dict[str, str] = field(default_factory=dict)  # the learner's fingerprints now, in the sampler's other dtypes
    flattened: bool = False  # the check set its rewards to 0, to meet a batch with no signal
    merged: dict[str, Merged] = field(default_factory=dict)  # by the name of the base's weight


@dataclass(frozen=True)
class TensorStep:
    """One trainable or optimized tensor in one update."""

    name: str
    size: int
    dtype: str  # as the optimizer steps it
    trainable: bool
    gradient_norm: float | None  # before clipping; None without a gradient
    nonfinite: int = 0
    optimized: bool = True
    lr: float | None = None
    weight_decay: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    step_before: int | None = None
    step_after: int | None = None
    moments_read: bool = True  # False: the optimizer keeps them under other names or sizes, and the probes hold 0
    quantised: bool = False  # its moments are kept in 8 bits


@dataclass(frozen=True)
class Update:
    """One optimizer step on one worker. Its segments and probes lie beside it."""

    index: int
    tensors: list[TensorStep]
    optimizer: str | None = None  # its class
    optimizer_steps: int = 1
    dropout_active: bool | None = None  # the loss's forward pass drew random numbers
    forward_dtype: str | None = None  # what its linear layers computed in
    state: State | None = None  # after it, with fingerprints for digests
    seconds: float = 0.0
    backward_drew: bool = False  # a backward pass moved the generators on
    gave_router_logits: bool = False  # so the loss may have a router's auxiliary term
    loss_scale: float | None = None  # of fp16; gradients and slopes are recorded without it

    @property
    def overflowed(self) -> bool:
        """The scaled gradient is not finite, which is how a scaler finds its scale. The step is to be skipped."""
        return self.loss_scale is not None and any(tensor.nonfinite for tensor in self.tensors)

    @property
    def gradient_norm(self) -> float | None:
        """Before clipping; None if no tensor has a gradient, or it overflowed."""
        norms = [tensor.gradient_norm for tensor in self.tensors if tensor.gradient_norm is not None]
        return math.hypot(*norms) if norms and not self.overflowed else None


@dataclass(frozen=True)
class Decode:
    prompt_id: str
    prompt_tokens: list[int]
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Heldout:
    decodes: list[Decode]


@dataclass(frozen=True)
class Export:
    """Held-out prompts and their decodes, scored the same way by three models: [sequence][token after the first]."""

    dtype: str
    noise: float
    live: list[list[float]]
    reloaded: list[list[float]]
    initial: list[list[float]]  # the prompts alone, of the first few sequences
    same_weights: bool = False  # the reloaded model holds the live one's very bits


@dataclass(frozen=True)
class Scores:
    """A few held-out prompts, scored as the checkpoint is saved, or once it is restored."""

    dtype: str
    noise: float
    logprobs: list[list[float]]


@dataclass(frozen=True)
class Evaluation:
    """Unshaped rewards of sampled held-out completions, by prompt id."""

    rewards: dict[str, list[float | None]]


@dataclass(frozen=True)
class Checkpoint:
    state: State


@dataclass(frozen=True)
class ReplayOrder:
    """What a worker has left for replay so far. But for `files`, all workers say the same."""

    versions: list[int]  # of the weights, by the updates in them
    rollouts: list[int]
    updates: list[int]
    tokens: int  # the budget of one update, over all workers
    files: dict[str, str]  # SHA-256 of its snapshots
    own_model: str = ""  # why the trainer's own model must be run, in its process
    foreign: list[str] = field(default_factory=list)  # where the live model is not the stock one


@dataclass(frozen=True)
class Done:
    """A worker's completion marker, written last."""

    files: dict[str, str]  # SHA-256 of its other files
    state: State | None = None
    usage: dict[str, float] = field(default_factory=dict)  # peak memory, tokens a second
