"""What the user knows of a run and its files do not record."""

from dataclasses import dataclass
from pathlib import Path

from rlqual.errors import InputError
from rlqual.text import suggest

GROUP_ESTIMATORS = ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline")
ESTIMATORS = (*GROUP_ESTIMATORS, "ppo", "reinforce_plus_plus", "custom")


@dataclass(frozen=True)
class DumpOptions:
    resumed: Path | None = None
    resumed_at: int | None = None
    deterministic: bool | None = None
    rollouts: range | None = None
    samples_per_prompt: int | None = None
    reward_key: str | None = None
    estimator: str | None = None
    disable_std_normalization: bool = False
    disable_rewards_normalization: bool = False
    normalize_advantages: bool = False
    kl_loss_coef: float | None = None
    entropy_coef: float | None = None
    logprob_tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.estimator not in (None, *ESTIMATORS):
            hint = suggest(str(self.estimator), ESTIMATORS)
            raise InputError(f"--advantage-estimator {self.estimator}: choose from {', '.join(ESTIMATORS)}.{hint}")
        if self.resumed is None and (self.resumed_at is not None or self.deterministic is not None):
            raise InputError("--resumed-at and --deterministic concern a restarted run. Name it with --resumed DIR.")
        if self.logprob_tolerance is not None and not 0 < self.logprob_tolerance <= 1:
            raise InputError(f"--logprob-tolerance {self.logprob_tolerance}: give nats a token, above 0 and at most 1.")

    def wants(self, rollout: int | None) -> bool:
        return self.rollouts is None or rollout is None or rollout in self.rollouts
