"""The model and the reward, run again plainly."""

from dataclasses import dataclass, field

from rlqual.evidence.arrays import Floats, Integers


@dataclass(frozen=True, eq=False)
class ReplayedSample:
    """A trajectory under the weights at the start of its rollout. Arrays follow its `sampled`."""

    sample: int
    logprobs: Floats  # at the declared temperature, unfiltered
    untempered: Floats  # at temperature 1
    filtered_low: Floats  # bounds under the declared filter, whose edge rounding can move
    filtered_high: Floats
    in_support: Integers  # 0 or 1
    ranks: Floats  # the mass of likelier tokens plus half its own; fair draws average 0.5
    initial: Floats | None = None  # as `logprobs`, under the initial weights
    inside: dict[str, float] = field(default_factory=dict)  # narrower filters that keep every token: the log-chance
    with_dropout: Floats | None = None  # as `logprobs`, under one fresh draw of the model's dropout
    renormalised: Floats | None = None  # over the sampler's support, where the trainer scores so; `initial` then too

    @property
    def as_trained(self) -> Floats:
        return self.logprobs if self.renormalised is None else self.renormalised


@dataclass(frozen=True)
class ReplayedRollout:
    noise: float  # the largest change in a log-probability that rounding alone made
    samples: list[ReplayedSample]
    lagged: list[ReplayedSample] | None = None  # the same, under the older weights that the sampler claims
    temperature: float | None = None  # another than the declared one, which explains the sampler's values
    narrower: tuple[str, float] | None = None  # the sampler's dtype and noise, where it rounds more than the trainer
    mean_noise: float | None = None  # only of a model with routed experts, whose worst token tells little
    filter: str = ""  # this and the next, as `temperature`, explain the sampler's values
    hidden_token: int | None = None


@dataclass(frozen=True, eq=False)
class ReplayedRow:
    """A segment under the weights that it was trained with. Arrays follow its `trained`."""

    logprobs: Floats
    untempered: Floats
    unrenormalised: Floats | None = None  # where `logprobs` are renormalised over the sampler's support
    entropies: Floats | None = None  # if the trainer's were recorded


@dataclass(frozen=True)
class ReplayedUpdate:
    """Beside it lie each row's own gradients at some of the probes."""

    rows: list[ReplayedRow | None]  # by segment; None beyond the budget
    logprob_noise: float = 0.0
    gradient_noise: float = 0.0  # relative, of one row's gradient
    skipped: str = ""  # why the model could not be run again
    temperature: float | None = None  # another than the declared one, which explains the trainer's values
    mean_noise: float | None = None  # as in `ReplayedRollout`
    by_recorded_slopes: bool = False  # the loss has no reference, so the rows' reward term is all of their slopes
    masks_lost: bool = False  # dropout could not be drawn again, so `rows` are without it
    hidden_token: int | None = None  # masking it in the prompt gives the trainer's values


@dataclass(frozen=True)
class Replay:
    """A replay's completion marker, written last."""

    files: dict[str, str]  # SHA-256 of its other files
    packages: dict[str, str]
    inferred: dict[str, float] = field(default_factory=dict)  # settings that were not declared


@dataclass(frozen=True)
class Rescored:
    """One rollout's rewards, twice more. Lists follow its samples."""

    rollout: int
    first: list[float | None]
    second: list[float | None]
    shaped: list[float | None]
    with_prompt: list[float | None] | None = None  # of prompt and completion together; tried on a mismatch
    error: str = ""
    functions: dict[str, list[float | None]] = field(default_factory=dict)  # of the first time, by name
    unsteady: list[str] = field(default_factory=list)  # the functions that gave other scores the second time, or raised
    reading_environments: list[str] = field(default_factory=list)  # functions, whose scores may rest on lost state


@dataclass(frozen=True)
class ReplayedRewards:
    rollouts: list[Rescored]


@dataclass(frozen=True)
class Attempt:
    """A made-up completion, as each reward function scored it."""

    kind: str
    row: int  # among those probed
    text: str
    form: str = ""  # in which it gives an answer
    asked: bool = False  # the prompts ask for that form
    note: str = ""
    rewards: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class RewardProbes:
    functions: list[str]
    attempts: list[Attempt]
    answer_field: str  # empty if the rows have none
    readers: list[str]  # the functions that take it by name
    errors: dict[str, str]  # by function, what it raised on an empty completion
