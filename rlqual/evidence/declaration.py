"""What a trainer says that it does, in terms that hold for any trainer.

The gates judge the evidence against this. None means "not declared", and leaves the checks that need it unmeasured.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlqual.evidence.arrays import Integers
from rlqual.evidence.trajectories import Trajectory

BUILT_IN, LOOP = "rlqual", "a PyTorch loop"
CRITIC = "critic"  # as a baseline: the advantages are not relative to a group
# A loop's evidence lacks what these bring only if the loop does not pass them.
CALL_KEYWORDS = (
    *("sampling()", "logprobs=", "advantages=", "raw_rewards=", "old_logprobs=", "ref_logprobs="),
    *("reference=", "state=", "declared="),
)
SECTIONS = ("model", "data", "sampling", "reward", "objective", "optimizer")
# The events of a long job.
EPOCH_END, SHORT_BATCH, EVALUATION, SAVE = "the end of an epoch", "a short last batch", "an evaluation", "a save"
SYNC, WARMUP_END, NO_SIGNAL = "a sync of the KL reference", "the end of warm-up", "a batch with no signal"
NONE_MEANS_OFF = ("optimizer.clip_norm", "objective.dual_clip", "objective.score_centering")


@dataclass(frozen=True)
class DeclaredModel:
    dtype: str | None = None  # of the forward pass
    master_dtype: str | None = None  # of the weights that the optimizer steps
    dropout: bool = False
    loops: int = 1
    trainable_parameters: int | None = None
    sharding: str | None = None  # none, fsdp1, fsdp2, or zero1 to zero3


@dataclass(frozen=True)
class DeclaredData:
    prompt_ids: list[str] | None = None  # the training rows in their stored order; equal prompts may repeat
    shuffle: bool | None = None  # anew each epoch
    epoch_end: str = "wrap"  # a batch that crosses it is filled from the next epoch (wrap), `drop`ped or `short`
    prompts_per_rollout: int | None = None
    updates_per_rollout: int = 1  # the parts that a rollout batch is trained in, times `passes`
    passes: int = 1  # how often each sample is trained on
    drops_flat_groups: bool = False  # groups of equal rewards are left out of the loss
    dropped_rows_count: bool = False  # they stay in its denominators all the same
    filter_on: str = "reward"  # which tells a flat group; or `raw_reward`, before shaping
    rows_in_any_order: bool = False  # they reach the loss as they finish, so launches need not agree in their order
    evaluation_overlap: tuple[int, int] | None = None  # of the evaluation's rows, those that are training rows, and all


@dataclass(frozen=True)
class DeclaredSampling:
    samples_per_prompt: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_new_tokens: int | None = None
    stop_tokens: list[int] | None = None
    stop_sequences: list[list[int]] | None = None
    lag: int = 0  # in rollout batches
    candidates: int | None = None
    other_filters: list[str] = field(default_factory=list)  # such as penalties: these have no reference
    suppressed_tokens: list[int] = field(default_factory=list)
    min_p: float = 0.0  # before top-k, as vLLM applies it
    stop_strings: list[str] = field(default_factory=list)
    max_context: int | None = None  # the engine's limit on prompt and completion together
    raw_logprobs: bool = False  # the engine reports them from before its temperature and filter
    logprobs_before_filter: bool = False  # or from between the two

    @property
    def filtered(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0 or bool(self.suppressed_tokens)

    @property
    def stops(self) -> list[list[int]] | None:
        """Every run of tokens that ends a completion; None if they are not known."""
        if self.stop_tokens is None and self.stop_sequences is None:
            return None
        return [[token] for token in self.stop_tokens or []] + (self.stop_sequences or [])

    def is_stopped(self, completion: Integers) -> bool:
        return any(completion[-len(stop) :].tolist() == stop for stop in self.stops or [])

    def stops_at(self, sample: Trajectory, start: int, end: int) -> bool:
        """Whether these of its tokens end on a stop of any kind."""
        by_text = sample.string_stops is not None and end - 1 in sample.string_stops
        return by_text or self.is_stopped(sample.tokens[start:end])


@dataclass(frozen=True)
class DeclaredReward:
    random: bool = False
    shaping: str = "{}"  # canonical JSON
    weights: dict[str, float] = field(default_factory=dict)  # by function; 1 if it is not here
    model_dtype: str | None = None  # of a reward model, whose scores move with the shape of its batch


@dataclass(frozen=True)
class DeclaredObjective:
    """The keys mean what they mean in a recipe. A name that has no reference formula leaves its replay unmeasured."""

    name: str | None = "grpo"
    aggregation: str | None = None  # see `rlqual.reference.aggregation`
    constant_length: int | None = None
    client_weighting: bool = False
    mask_truncated: bool = False
    estimator: str | None = "group_relative"  # which `baseline` and `std` describe
    baseline: str | None = "group_mean"
    std: str | None = None
    std_eps: float = 1e-6
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    ratio_level: str = "token"  # or one ratio for the row: from the `sequence`'s mean log-ratio, or its `sequence_sum`
    sapo_temperatures: tuple[float, float] = (1.0, 1.05)  # for positive advantages, and for the others
    vespo_shapes: tuple[float, float, float, float] = (2.0, 3.0, 3.0, 2.0)  # k and lambda; likewise
    top_entropy_quantile: float = 1.0  # the share of tokens that the reward term keeps
    off_policy_threshold: float | None = None  # a row with a negative advantage is dropped beyond this mean KL
    off_policy_from: str = "old"  # or `sampler`
    renormalised: bool = False  # all log-probabilities are over the tokens that the sampler's filter kept
    normalize_each_reward: bool = False  # within its group, before the weighted sum
    kl_in_reward: float = 0.0  # the coefficient of a row's summed KL, taken off its reward
    reward_kl_estimator: str = "k1"
    kl_beta: float | None = 0.0
    kl_estimator: str = "k3"
    kl_times_ratio: bool = False
    moving_reference: bool = False  # the reference follows the policy by design
    reference_sync_every: int | None = None  # updates
    reference_mix: float = 1.0  # the policy's share in the synced reference
    entropy_coef: float = 0.0
    entropy_aggregation: str | None = None  # None: as the other terms
    importance: str = "none"
    importance_low: float = 0.0
    importance_high: float = 2.0
    score_centering: str | None = None
    tis_cap: float = 2.0
    mis_bounds: tuple[float, float] = (0.5, 5.0)
    loop_weights: str = "uniform"
    loop_alpha: float = 1.0
    loop_tau: float = 1.0
    detach_exit_pdf: bool = False


@dataclass(frozen=True)
class DeclaredOptimizer:
    name: str | None = None  # `adamw` and `adam` have a reference
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None  # None: no clipping
    schedule: str | None = "constant"  # constant, linear or cosine
    warmup_updates: int = 0
    schedule_updates: int | None = None  # the length of the schedule; None: the run's
    rates: list[float] | None = None  # each update's rate, for any other schedule
    skipped_steps: tuple[int, int] | None = None  # after this update the check moved the schedule on by so many
    undecayed: list[str] = field(default_factory=list)  # tensor names
    lr_scale: dict[str, float] = field(default_factory=dict)  # by tensor name


@dataclass(frozen=True)
class Estimator:
    baseline: str | None = "group_mean"  # `none` leaves the rewards as they are
    std: str | None = "group_sample"
    whitened: bool = False  # afterwards, over the batch's kept tokens


@dataclass(frozen=True)
class Declaration:
    updates: int
    split_after: int
    trainer: str = LOOP
    deterministic: bool = True
    model: DeclaredModel = field(default_factory=DeclaredModel)
    data: DeclaredData = field(default_factory=DeclaredData)
    sampling: DeclaredSampling = field(default_factory=DeclaredSampling)
    reward: DeclaredReward = field(default_factory=DeclaredReward)
    objective: DeclaredObjective = field(default_factory=DeclaredObjective)
    optimizer: DeclaredOptimizer = field(default_factory=DeclaredOptimizer)
    notes: list[str] = field(default_factory=list)  # shown in every report, such as an untested version
    absent: dict[str, str] = field(default_factory=dict)  # by gate: why this trainer cannot show it, and what would
    unseen: dict[str, str] = field(default_factory=dict)  # by gate: a part that it cannot see, beside what it judges
    ignored: dict[str, str] = field(default_factory=dict)  # by setting that the trainer never reads: the one it does
    advice: dict[str, str] = field(default_factory=dict)  # by "gate" or "gate:topic": this trainer's workaround
    # Keys and recorder keywords that the user did not give. A key here holds a default, or what the run showed.
    left_out: list[str] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)  # keys that hold what the run showed
    events: dict[str, list[int]] = field(default_factory=dict)  # of the real job: the updates that each follows here
    names: dict[str, str] = field(default_factory=dict)  # what the trainer's own configuration calls each dotted key
    config: dict[str, Any] = field(default_factory=dict)  # that configuration, without secrets and output paths
    # For files that a trainer saved by itself, which leave these to the user's flags.
    resumed_at: int | None = None  # the first update after the restart; the resume phase may hold earlier ones too
    logprob_tolerance: float | None = None  # the largest healthy mean gap between sampler and trainer, in nats
    whitened: bool = False
    estimator_flags: dict[str, Estimator] = field(default_factory=dict)  # the trainer's, fewest first
    assumed: list[str] = field(default_factory=list)  # `estimator`, and keys, that no file or flag gave
    unsaved: dict[str, str] = field(default_factory=dict)  # by evidence: what to say if it lacks, with the flag for it

    @property
    def estimator(self) -> Estimator:
        return Estimator(self.objective.baseline, self.objective.std, self.whitened)

    @property
    def grouped(self) -> bool:
        return self.objective.baseline != CRITIC

    def omits(self, name: str) -> bool:
        return name in self.left_out or (self.trainer == LOOP and name in CALL_KEYWORDS)


def settings_of(declared: Declaration) -> dict[str, Any]:
    """By dotted key."""
    return {f"{name}.{key}": value for name in SECTIONS for key, value in vars(getattr(declared, name)).items()}


def chosen_settings(declared: Declaration, in_own_words: bool = True) -> dict[str, Any]:
    """What its user chose, without what the check made of that."""
    if in_own_words and declared.config:
        return dict(declared.config)
    derived = ("data.prompt_ids", "data.evaluation_overlap", "optimizer.skipped_steps", "optimizer.rates")
    return {key: value for key, value in settings_of(declared).items() if key not in derived}


def with_inferred(declared: Declaration, settings: Mapping[str, Any]) -> Declaration:
    for key, value in settings.items():
        name, _, own = key.partition(".")
        section = replace(getattr(declared, name), **{own: value})
        declared = replace(declared, **{name: section}, inferred=[*declared.inferred, key])
    return declared
