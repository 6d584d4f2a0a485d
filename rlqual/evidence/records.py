"""The records that a driver and its workers save. Updates and rollouts count from 1; policy version 0 is the start."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from rlqual.evidence.declaration import Declaration

PHASES = ("continuous", "split", "resume")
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


@dataclass(frozen=True)
class Sample:
    """One completion, as the sampler drew it and the reward scored it."""

    id: int  # unique within its rollout, over all workers
    group: int  # likewise; groups are numbered in the order that their prompts were drawn
    prompt_id: str
    prompt_tokens: list[int]
    tokens: list[int]  # with the end token
    finish: str = "stop"  # stop, length or abort
    reward: float | None = None  # after shaping; None is unscored
    advantage: float | None = None
    raw_reward: float | None = None  # before shaping
    logprobs: list[float] | None = None  # the sampler's, after temperature and filter
    stream: int | None = None  # the seed of its random stream
    epoch: int | None = None
    text: str | None = None
    pieces: list[str] | None = None  # each token as text, for reports
    prompt_text: str | None = None
    candidate_ids: list[list[int]] | None = None  # [token][candidate], for score centering
    candidate_logprobs: list[list[float]] | None = None
    second_hand: bool = False  # the draw itself was not seen, so the tokens are the trainer's own copy
    mask: list[bool] | None = None  # by token: the policy drew it, and it is meant to be trained; None is all
    episode: int | None = None  # samples that share one are parts of a single attempt

    @property
    def kept_offsets(self) -> list[int]:
        return [at for at in range(len(self.tokens)) if self.mask is None or self.mask[at]]


@dataclass(frozen=True)
class SamplerReport:
    """The sampler's model, as seen while it generated."""

    fingerprints: dict[str, str] = field(default_factory=dict)  # by tensor
    ran: list[str] = field(default_factory=list)  # the tensors whose modules ran
    settings: dict[str, Any] = field(default_factory=dict)  # as `Start.settings`
    later: list["SamplerReport"] = field(default_factory=list)  # further calls with other weights or settings

    @property
    def calls(self) -> list["SamplerReport"]:
        return [self, *self.later]


@dataclass(frozen=True)
class Rollout:
    """One worker's share of a rollout batch."""

    index: int
    after_update: int  # updates done when it was recorded
    policy_version: int  # updates in the weights that the sampler claims
    samples: list[Sample]
    sampler: SamplerReport | None = None


@dataclass(frozen=True)
class TrainedRow:
    """One sequence as the loss saw it. The per-token lists follow `trained`."""

    rollout: int
    sample: int
    micro_batch: int  # within this worker and update, from 0
    tokens: list[int]  # prompt and completion, without padding
    trained: list[int]  # positions in `tokens` that the loss mask keeps as targets; outside it lies padding
    advantage: float | None = None
    left_padding: int = 0
    logprobs: list[float] | None = None  # of the last loop
    old_logprobs: list[float] | None = None
    ref_logprobs: list[float] | None = None
    slopes: list[list[float]] | None = None  # [loop][token]: d loss / d logprob, as the backward pass had it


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


@dataclass(frozen=True)
class Update:
    """One optimizer step on one worker. Its probes lie beside it."""

    index: int
    rows: list[TrainedRow]
    tensors: list[TensorStep]
    optimizer: str | None = None  # its class
    optimizer_steps: int = 1
    dropout_active: bool | None = None  # the loss's forward pass drew random numbers
    forward_dtype: str | None = None  # what its linear layers computed in
    state: State | None = None  # after it, with fingerprints for digests
    seconds: float = 0.0

    @property
    def gradient_norm(self) -> float | None:
        """Before clipping; None if no tensor has a gradient."""
        norms = [tensor.gradient_norm for tensor in self.tensors if tensor.gradient_norm is not None]
        return math.hypot(*norms) if norms else None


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


@dataclass(frozen=True)
class Evaluation:
    """Unshaped rewards of sampled held-out completions, by prompt id."""

    rewards: dict[str, list[float | None]]


@dataclass(frozen=True)
class Checkpoint:
    state: State


@dataclass(frozen=True)
class Done:
    """A worker's completion marker, written last."""

    files: dict[str, str]  # SHA-256 of its other files
    state: State | None = None
    usage: dict[str, float] = field(default_factory=dict)  # peak memory, tokens a second
