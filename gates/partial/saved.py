"""What a trainer's own files hold beyond the usual views.

Rollouts keep the numbers that the files give them, and all training on one rollout is the update of that number.
`Sample.advantage` is the reward as normalised in its group; `TrainedRow.advantage` is what reached the loss.
"""

from dataclasses import dataclass, field

from rlqual.evidence.arrays import Floats
from rlqual.evidence.records import Sample
from rlqual.evidence.views import ArmEvidence
from rlqual.gates.case import Case, Unmeasured


@dataclass(frozen=True)
class SavedSample(Sample):
    mask: list[bool] | None = None  # the completion's tokens that are meant to be trained on; None is all
    episode: int | None = None  # samples that share one are parts of a single attempt
    from_sampler: bool = True  # False: known only from the trained batch


def kept_offsets(sample: Sample) -> list[int]:
    mask = sample.mask if isinstance(sample, SavedSample) else None
    return list(range(len(sample.tokens))) if mask is None else [at for at, kept in enumerate(mask) if kept]


@dataclass(frozen=True)
class SavedTensor:
    role: str  # weight, master, first, second (Adam's moments), momentum or other
    dtype: str
    checksum: int
    nonzero: bool
    finite: bool
    probes: Floats  # at coordinates fixed by its name and size


@dataclass(frozen=True)
class SavedCheckpoint:
    name: str
    after_update: int | None
    tensors: dict[str, SavedTensor]
    steps: dict[str, float]  # the optimizer's counters
    schedule: dict[str, str]  # rates and the scheduler's state

    def of_role(self, *roles: str) -> dict[str, SavedTensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.role in roles}


@dataclass(frozen=True)
class Estimator:
    centred: bool = True  # on the group's mean
    scaled: bool = True  # by the group's sample deviation
    whitened: bool = False  # afterwards, over the batch's kept tokens


@dataclass
class SavedArm(ArmEvidence):
    """The `resume` phase holds all that the restarted run saved, perhaps from before its restart too."""

    checkpoints: dict[str, list[SavedCheckpoint]] = field(default_factory=dict)  # by phase, oldest first
    misaligned: list[tuple[str, int, str]] = field(default_factory=list)  # phase, update, and what does not line up
    drifting: set[int] = field(default_factory=set)  # updates whose log-probabilities may follow an optimizer step
    grouped: bool = True  # advantages are relative to a group's rewards
    estimator: Estimator | None = None  # None: it has no reference
    estimator_declared: bool = False  # else it is only the trainer's default
    other_estimators: dict[str, Estimator] = field(default_factory=dict)  # by the flags that select them
    resumed_at: int | None = None  # the first update after the restart
    deterministic: bool | None = None
    logprob_tolerance: float | None = None


def saved(case: Case) -> SavedArm:
    if not isinstance(case.arm, SavedArm):
        raise Unmeasured("no worker recorded anything")
    return case.arm


def held_as_far_as_shown(case: Case, unseen: str) -> None:
    """The weaker form found nothing wrong, which is less than a pass."""
    case.measured["weaker_form_held"] = True
    case.could_not_look(unseen)


def unrecorded(case: Case, gate: str) -> Unmeasured:
    return Unmeasured(case.declared.absent.get(gate, "the files do not show it"))
